"""A quantized layer's forward pass: checked in full once, and then repeated where it can be."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from narrowlab.formats import function
from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.ops.producers.activations import Activations
from narrowlab.ops.shortcuts import Launched, Shortcuts
from narrowlab.runtime.device import autocast_dtype


def run(
    x: Tensor | Activations, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    if torch.compiler.is_compiling() or not format.relaunches:
        return _product(x, format, tensors, bias, shape)
    parts: tuple[Any, ...]
    kind: Any  # what else the output depends on
    if isinstance(x, Activations):
        parts, kind = x[:3], x[3:]
    else:
        parts, kind = (
            (x, None, None),
            torch._C._is_any_autocast_enabled() and autocast_dtype(x.device),
        )
    return _shortcuts.run(
        (*parts, *tensors.values(), bias), (format.handle, shape, kind, *tensors), None
    )


def _checked(
    inputs: tuple[Any, ...], options: tuple[Any, ...], out: None
) -> tuple[Tensor, Launched | None]:
    (first, scales, blocks, *stored, bias), (name, shape, kind, *keys) = inputs, options
    x = Activations(first, scales, blocks, *kind) if isinstance(kind, tuple) else first
    format, tensors = from_handle(name), dict(zip(keys, stored, strict=True))
    y = _product(x, format, tensors, bias, shape)
    read = [one for one in inputs if one is not None]
    is_as_given = y.dtype == x.dtype and all(one.is_contiguous() for one in read)
    if y.requires_grad or not (y.numel() and is_as_given):
        return y, None
    launch = format.relaunch(first.view(-1, shape[1]), scales, tensors, bias, y.dtype)
    return y, Launched(launch, read, [y], itemgetter(0)) if launch else None


_shortcuts = Shortcuts(_checked)


def _product(
    x: Tensor | Activations, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    (n, k), device = shape, next(iter(tensors.values())).device
    if isinstance(x, Activations):
        _check_activations(x, format.name, format.input_format(tensors, shape), k, device)
        return function.multiply(x, format, tensors, bias, n).view(*x.shape[:-1], n)
    if x.ndim == 0 or x.shape[-1] != k or not x.is_floating_point():
        raise RuntimeError(
            f"this {format.name} layer takes floats of shape (..., {k}), "
            f"got {x.dtype} of shape {tuple(x.shape)}"
        )
    if x.device != device:
        raise RuntimeError(f"the input is on {x.device} but the layer is on {device}")
    if (dtype := autocast_dtype(device)) and x.dtype != torch.float64:
        x = x.to(dtype)
    if x.ndim == 2:
        return function.linear(x, format, tensors, bias, shape)
    return function.linear(x.reshape(-1, k), format, tensors, bias, shape).view(*x.shape[:-1], n)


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
