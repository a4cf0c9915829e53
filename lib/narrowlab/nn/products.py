"""A format's product with no gradient: checked in full once, and then repeated where it can be."""

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.ops.producers.activations import Activations
from narrowlab.ops.shortcuts import Launched, Shortcuts
from narrowlab.runtime.device import without_autocast
from narrowlab.runtime.repeat import tensors_in

Input = Tensor | Activations


def run(x: Input, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape) -> Tensor:
    if format.relaunches:
        return _shortcuts.run(None, x, tensors, bias, format.handle, shape)
    return _product(x, format, tensors, bias, shape)


def _checked(
    out: None, x: Input, tensors: Tensors, bias: Tensor | None, handle: str, shape: Shape
) -> tuple[Tensor, Launched | None]:
    format, read = from_handle(handle), list(tensors_in((x, tensors, bias)))
    y = _product(x, format, tensors, bias, shape)
    if not (y.numel() and all(one.is_contiguous() for one in read)):
        return y, None
    scales = x.scales if isinstance(x, Activations) else None
    return y, format.relaunch(read[0].view(-1, shape[1]), scales, tensors, bias, y)


_shortcuts = Shortcuts(_checked)


def _product(
    x: Input, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    check(x, format, tensors, shape)
    (n, k), leading = shape, x.shape[:-1]
    if 0 in leading:
        return torch.empty((*leading, n), dtype=x.dtype, device=x.device)
    bias = None if bias is None else bias.contiguous()
    with without_autocast(x.device):
        if isinstance(x, Activations):
            y = format.multiply(x.tokens(), tensors, bias, x.dtype)
        else:
            rows = x if len(leading) == 1 else x.reshape(-1, k)
            y = format.linear(rows.contiguous(), tensors, bias, shape)
    return y if len(leading) == 1 else y.view(*leading, n)


def check(x: Input, format: Format, tensors: Tensors, shape: Shape) -> None:
    """Raise unless the layer can take `x`."""
    name, k, device = format.name, shape[1], next(iter(tensors.values())).device
    if isinstance(x, Activations):
        _check_activations(x, name, format.input_format(tensors, shape), k, device)
    elif x.ndim == 0 or x.shape[-1] != k or not x.is_floating_point():
        raise RuntimeError(
            f"this {name} layer takes floats of shape (..., {k}), "
            f"got {x.dtype} of shape {tuple(x.shape)}"
        )
    elif x.device != device:
        raise RuntimeError(f"the input is on {x.device} but the layer is on {device}")


def _check_activations(
    x: Activations, name: str, wanted: str | None, k: int, device: torch.device
) -> None:
    if wanted is None:
        raise ValueError(f"this {name} layer takes only floats, not {x.format}")
    if (x.format, x.shape[-1], x.device) != (wanted, k, device):
        raise ValueError(
            f"this {name} layer takes {wanted} of width {k} on {device}, "
            f"but the producer made {x.format} of width {x.shape[-1]} on {x.device}"
        )
    x.check()
