"""How a layer's stored tensors look to code that walks `parameters()` or `state_dict()`."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.formats.base import Format, Tensors
from narrowlab.runtime.stand_in import ALIGNMENT

# Libraries take a module's dtype from its first parameter. Without a bias, that is this empty one.
FLOAT_LIKE = "float_like"


def parameter(tensor: Tensor) -> nn.Parameter:
    with torch.inference_mode(False):
        frozen = nn.Parameter(tensor.contiguous(), requires_grad=False)
    keep_frozen({"": frozen})
    return frozen


def keep_frozen(tensors: Tensors) -> None:
    """`model.requires_grad_()` would fail on the codes, and unfreeze scales that never train."""
    for tensor in tensors.values():
        vars(tensor)["requires_grad_"] = _stay_frozen


def _stay_frozen(requires_grad: bool = True) -> None:
    if requires_grad:
        warnings.warn(
            "quantized weights stay frozen; to train a layer itself, nl.dequantize it first",
            stacklevel=3,
        )


def placeholder(row: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The `weight` of a state dict, which has no rows.

    LoRA loaders find the layer and its K by it. A dense model refuses it, where a missing weight
    would stay random.
    """
    return torch.empty((0, *row), dtype=dtype, device="cpu")


def take_weight(state: dict[str, Any], prefix: str, key: str = "weight") -> Tensor | None:
    """Remove the `weight` of a state dict, and return it if it is a dense one."""
    weight = state.pop(prefix + key, None)
    return None if weight is None or weight.shape[:1] == (0,) else weight


def outline(tensors: Tensors) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}


def why_not_like(own: Tensors, given: Tensors, format: Format) -> str | None:
    if outline(given) != outline(own):
        return f"should be {outline(own)} for {format.name}, not {outline(given)}"
    reason = format.why_damaged(given) if all(map(_is_local, given.values())) else None
    return reason and f"is damaged: {reason}"


def for_kernels(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, since `assign=True` keeps the very tensor that it is given."""
    if _is_local(tensor) and (tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous()):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _is_local(tensor: Tensor) -> bool:
    """Neither a shard nor on the meta device."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
