"""A format's product as autograd and `torch.compile` see it.

The compiler gets opaque ops, so compiled and eager calls run the same kernels and give the
same bits. Eager calls skip the dispatcher, which would cost more than a kernel launch.
"""

from typing import Any

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.runtime.device import without_autocast


def linear(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """x·Wᵀ + bias for (M, K) `x`. Only the stored tensors are kept for the backward pass."""
    if torch.compiler.is_compiling():
        keys = " ".join(tensors)
        return _linear_op(x, list(tensors.values()), bias, format.handle, keys, shape[0])
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _FrozenLinear.apply(x, format, tensors, bias, shape)
    return _forward(x, format, tensors, bias, shape)


def decode(format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A fresh, contiguous copy of the weight in its original basis."""
    stored = list(tensors.values())
    if torch.compiler.is_compiling():
        return _decode_op(stored, format.handle, " ".join(tensors), shape[0], shape[1], dtype)
    return _decode(format, tensors, shape, dtype)


def _decode(format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype) -> Tensor:
    with without_autocast(next(iter(tensors.values())).device):
        weight = format.dequantize(tensors, shape)
    return weight.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _forward(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    if len(x) == 0:
        return x.new_empty((0, shape[0]))
    with without_autocast(x.device):
        bias = None if bias is None else bias.contiguous()
        return format.linear(x.contiguous(), tensors, bias, shape)


def _backward(gradient: Tensor, format: Format, tensors: Tensors, shape: Shape) -> Tensor:
    with without_autocast(gradient.device):
        return format.input_gradient(gradient, tensors, shape)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        ctx.format, ctx.keys, ctx.shape = format, list(tensors), shape
        ctx.save_for_backward(*tensors.values())
        return _forward(x, format, tensors, bias, shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.keys, ctx.saved_tensors, strict=True))
        needs_x, _, _, needs_bias, _ = ctx.needs_input_grad
        for_x = _backward(gradient, ctx.format, tensors, ctx.shape) if needs_x else None
        return for_x, None, None, gradient.sum(0) if needs_bias else None, None


@torch.library.custom_op("narrowlab::linear", mutates_args=())
def _linear_op(
    x: Tensor, stored: list[Tensor], bias: Tensor | None, handle: str, keys: str, n: int
) -> Tensor:
    tensors = dict(zip(keys.split(), stored, strict=True))
    return _forward(x, from_handle(handle), tensors, bias, (n, x.shape[1]))


@torch.library.custom_op("narrowlab::input_gradient", mutates_args=())
def _gradient_op(gradient: Tensor, stored: list[Tensor], handle: str, keys: str, k: int) -> Tensor:
    tensors = dict(zip(keys.split(), stored, strict=True))
    return _backward(gradient, from_handle(handle), tensors, (gradient.shape[1], k))


@torch.library.custom_op("narrowlab::decode", mutates_args=())
def _decode_op(
    stored: list[Tensor], handle: str, keys: str, n: int, k: int, dtype: torch.dtype
) -> Tensor:
    return _decode(from_handle(handle), dict(zip(keys.split(), stored, strict=True)), (n, k), dtype)


def _fake(rows: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((rows.shape[0], others[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, stored, _, ctx.handle, ctx.keys, _ = inputs
    ctx.k = x.shape[1]
    ctx.save_for_backward(*stored)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    stored = list(ctx.saved_tensors)
    for_x = _gradient_op(gradient, stored, ctx.handle, ctx.keys, ctx.k)  # pruned if unused
    for_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
    return for_x, [None] * len(stored), for_bias, None, None, None


_linear_op.register_fake(_fake)
_gradient_op.register_fake(_fake)
_decode_op.register_fake(
    lambda stored, _, __, n, k, dtype: stored[0].new_empty((n, k), dtype=dtype)
)
_linear_op.register_autograd(_differentiate, setup_context=_save)
