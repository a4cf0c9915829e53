"""Checks that public ops make before any launch."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def expect(
    name: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless `tensor` is contiguous and as described."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {tuple(shape)} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def expect_floats(
    name: str, tensor: object, x: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    """Raise unless `tensor` has one of `dtypes`, and is where the input `x` is."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {x.device}")


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.element_size() * (1 + sum((size - 1) * stride for size, stride in steps))


def expect_apart(name: str, buffer: Tensor, other_name: str, other: Tensor) -> None:
    """Raise if a contiguous buffer overlaps a tensor. A compiled graph makes its own buffers."""
    if torch.compiler.is_compiling():
        return
    start, other_start = buffer.data_ptr(), other.data_ptr()
    if start < other_start + span(other) and other_start < start + buffer.nbytes:
        raise ValueError(f"{name} must not overlap {other_name}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)


def refuse_gradient(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(f"{what} has no gradient; call it under torch.no_grad(), or detach")
