"""A format's product as autograd and `torch.compile` see it.

The compiler gets opaque ops, so compiled and eager calls run the same kernels and give the same
bits. Eager calls skip the dispatcher, which would cost more than a kernel launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.nn import products
from narrowlab.ops.arguments import needs_gradient, refuse_gradient
from narrowlab.ops.opaque import register
from narrowlab.ops.producers.activations import Activations
from narrowlab.runtime.device import autocast_dtype, without_autocast


def linear(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """x·Wᵀ + bias for (..., K) `x`. Only the stored tensors are kept for the backward pass."""
    if (dtype := autocast_dtype(x.device)) and x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(dtype)
    is_training = needs_gradient(x, bias)
    if not (is_training or torch.compiler.is_compiling()):
        return products.run(x, format, tensors, bias, shape)
    products.check(x, format, tensors, shape)
    rows, spec = x if x.ndim == 2 else x.reshape(-1, shape[1]), _spec(format, tensors)
    if is_training:
        y = _FrozenLinear.apply(rows, bias, spec, *shape, *tensors.values())
    else:
        y = torch.ops.narrowlab.linear(rows, bias, list(tensors.values()), spec, *shape)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], shape[0])


def multiply(
    x: Activations, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """The same for what a producer made."""
    refuse_gradient("a layer fed by a producer", bias)
    if not torch.compiler.is_compiling():
        return products.run(x, format, tensors, bias, shape)
    products.check(x, format, tensors, shape)
    stored, spec = list(tensors.values()), _spec(format, tensors)
    return torch.ops.narrowlab.multiply(*x, bias, stored, spec, *shape)


def decode(format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A fresh, contiguous copy of the weight in its original basis."""
    return _call(_decode, dtype, list(tensors.values()), _spec(format, tensors), *shape)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, spec: str, n: int, k: int, *stored: Tensor
    ) -> Tensor:
        ctx.layer = spec, n, k
        ctx.save_for_backward(*stored)
        return _call(_linear, x, bias, list(stored), spec, n, k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored, (needs_x, needs_bias) = list(ctx.saved_tensors), ctx.needs_input_grad[:2]
        if torch.is_grad_enabled() and gradient.requires_grad:
            raise RuntimeError("a quantized layer has a first derivative only")
        for_x = _call(_input_gradient, gradient, stored, *ctx.layer) if needs_x else None
        return for_x, gradient.sum(0) if needs_bias else None, *[None] * (3 + len(stored))


def _spec(format: Format, tensors: Tensors) -> str:
    """The keys and the format as one string, since a graph holds neither dicts nor objects."""
    return " ".join(tensors) + ":" + format.handle


def _unpack(stored: Sequence[Tensor], spec: str) -> tuple[Format, Tensors]:
    keys, _, handle = spec.partition(":")
    return from_handle(handle), dict(zip(keys.split(), stored, strict=True))


def _linear(
    x: Tensor, bias: Tensor | None, stored: list[Tensor], spec: str, n: int, k: int
) -> Tensor:
    return products.run(x, *_unpack(stored, spec), bias, (n, k))


def _multiply(
    codes: Tensor,
    scales: Tensor,
    block_scales: Tensor | None,
    format: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    stored: list[Tensor],
    spec: str,
    n: int,
    k: int,
) -> Tensor:
    x = Activations(codes, scales, block_scales, format, dtype)
    return products.run(x, *_unpack(stored, spec), bias, (n, k))


def _input_gradient(gradient: Tensor, stored: list[Tensor], spec: str, n: int, k: int) -> Tensor:
    format, tensors = _unpack(stored, spec)
    with without_autocast(gradient.device):
        return format.input_gradient(gradient, tensors, (n, k))


def _decode(dtype: torch.dtype, stored: list[Tensor], spec: str, n: int, k: int) -> Tensor:
    format, tensors = _unpack(stored, spec)
    with without_autocast(stored[0].device):
        weight = format.dequantize(tensors, (n, k))
    return weight.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _call(function: Callable[..., Tensor], *args: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return getattr(torch.ops.narrowlab, function.__name__[1:])(*args)
    return function(*args)


register("linear", _linear, lambda x, bias, stored, spec, n, k: x.new_empty((x.shape[0], n)))
register(
    "multiply",
    _multiply,
    lambda codes, scales, blocks, format, dtype, *rest: codes.new_empty(
        (*codes.shape[:-1], rest[-2]), dtype=dtype
    ),
)
register(
    "input_gradient", _input_gradient, lambda rows, *rest: rows.new_empty((rows.shape[0], rest[-1]))
)
register(
    "decode", _decode, lambda dtype, stored, spec, n, k: stored[0].new_empty((n, k), dtype=dtype)
)
