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
from narrowlab.ops.arguments import needs_gradient, refuse_gradient
from narrowlab.ops.opaque import register
from narrowlab.ops.producers.activations import Activations
from narrowlab.ops.tokens import Tokens
from narrowlab.runtime.device import without_autocast


def linear(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """x·Wᵀ + bias for (M, K) `x`. Only the stored tensors are kept for the backward pass."""
    if needs_gradient(x, bias):
        return _FrozenLinear.apply(x, bias, _spec(format, tensors), *shape, *tensors.values())
    if torch.compiler.is_compiling():
        return _call(_linear, x, bias, list(tensors.values()), _spec(format, tensors), *shape)
    return _forward(x, format, tensors, bias, shape)


def multiply(
    x: Activations, format: Format, tensors: Tensors, bias: Tensor | None, n: int
) -> Tensor:
    """The same as a matrix, for what a producer made."""
    refuse_gradient("a layer fed by a producer", bias)
    if torch.compiler.is_compiling():
        stored, spec = list(tensors.values()), _spec(format, tensors)
        return _call(_multiply, *x.tokens(), x.dtype, bias, stored, spec, n)
    return _from_tokens(x.tokens(), format, tensors, bias, x.dtype, n)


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
    return _forward(x, *_unpack(stored, spec), bias, (n, k))


def _forward(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    if x.shape[0] == 0:
        return x.new_empty((0, shape[0]))
    with without_autocast(x.device):
        bias = None if bias is None else bias.contiguous()
        return format.linear(x.contiguous(), tensors, bias, shape)


def _multiply(
    codes: Tensor,
    scales: Tensor,
    block_scales: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None,
    stored: list[Tensor],
    spec: str,
    n: int,
) -> Tensor:
    return _from_tokens(Tokens(codes, scales, block_scales), *_unpack(stored, spec), bias, dtype, n)


def _from_tokens(
    tokens: Tokens,
    format: Format,
    tensors: Tensors,
    bias: Tensor | None,
    dtype: torch.dtype,
    n: int,
) -> Tensor:
    if tokens.codes.shape[0] == 0:
        return tokens.codes.new_empty((0, n), dtype=dtype)
    with without_autocast(tokens.codes.device):
        return format.multiply(tokens, tensors, None if bias is None else bias.contiguous(), dtype)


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
    lambda codes, scales, blocks, dtype, *rest: codes.new_empty(
        (codes.shape[0], rest[-1]), dtype=dtype
    ),
)
register(
    "input_gradient", _input_gradient, lambda rows, *rest: rows.new_empty((rows.shape[0], rest[-1]))
)
register(
    "decode", _decode, lambda dtype, stored, spec, n, k: stored[0].new_empty((n, k), dtype=dtype)
)
