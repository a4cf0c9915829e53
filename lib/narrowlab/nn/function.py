"""A format's product: its checks, and how autograd and `torch.compile` see it."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Layout, Shape, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.ops.arguments import FLOATS, expect, expect_rows, needs_gradient, refuse_gradient
from narrowlab.ops.entry import Entry
from narrowlab.ops.quantize.activations import Activations, plan_matrix
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import autocast_dtype


def linear(
    x: Tensor, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """x·Wᵀ + bias for (..., K) `x`. Only the stored tensors are kept for the backward pass."""
    if (dtype := autocast_dtype(x)) and x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(dtype)
    if not needs_gradient(x, bias):
        return _linear(x, bias, [*tensors.values()], spec_of(format, tensors), *shape)
    expect_rows(f"this {format.name} layer", x, shape[1])
    rows = x if x.ndim == 2 else x.reshape(-1, shape[1])
    y = _FrozenLinear.apply(rows, bias, spec_of(format, tensors), *shape, *tensors.values())
    return y if x.ndim == 2 else y.view(*x.shape[:-1], shape[0])


def multiply(
    x: Activations, format: Format, tensors: Tensors, bias: Tensor | None, shape: Shape
) -> Tensor:
    """The same for what a producer made."""
    refuse_gradient("a layer fed by a producer", bias)
    return _multiply(*x, bias, [*tensors.values()], spec_of(format, tensors), *shape)


def decode(format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A fresh, contiguous copy of the weight in its original basis."""
    return _decode(dtype, [*tensors.values()], spec_of(format, tensors), *shape)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, spec: str, n: int, k: int, *stored: Tensor
    ) -> Tensor:
        ctx.layer = spec, n, k
        ctx.save_for_backward(*stored)
        return _linear(x, bias, list(stored), spec, n, k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored, (needs_x, needs_bias) = list(ctx.saved_tensors), ctx.needs_input_grad[:2]
        if torch.is_grad_enabled() and gradient.requires_grad:
            raise RuntimeError("a quantized layer has a first derivative only")
        for_x = _input_gradient(gradient, stored, *ctx.layer) if needs_x else None
        return for_x, gradient.sum(0) if needs_bias else None, *[None] * (3 + len(stored))


def spec_of(format: Format, tensors: Tensors) -> str:
    """The keys and the format as one string, since a graph holds neither dicts nor objects."""
    return f"{' '.join(tensors)}:{format.handle}"


def format_in(spec: str) -> Format:
    return from_handle(spec.partition(":")[2])


@lru_cache(maxsize=256)
def _parsed(spec: str, n: int, k: int) -> tuple[Format, list[str], Layout]:
    format, keys = format_in(spec), spec.partition(":")[0]
    return format, keys.split(), (format.layout((n, k)) or {}) | format.extras((n, k))


def checked(stored: list[Tensor], spec: str, n: int, k: int) -> tuple[Format, Tensors]:
    """A layer's tensors may have been replaced by anything, and a kernel trusts their sizes."""
    format, keys, layout = _parsed(spec, n, k)
    tensors = dict(zip(keys, stored, strict=True))
    for key, tensor in tensors.items():
        if key in layout and (tensor.shape, tensor.dtype) != layout[key]:
            # PEFT widens 16-bit parameters for training, which loses nothing.
            wider = [torch.float32] * (layout[key].dtype in (torch.bfloat16, torch.float16))
            expect(f"this {format.name} layer's {key}", tensor, *layout[key], *wider)
    return format, tensors


def checked_bias(
    plan: PlanBuilder, bias: Tensor | None, n: int, dtype: torch.dtype
) -> Tensor | None:
    """Kernels add it in fp32, and read no wider one."""
    if bias is not None:
        expect("this layer's bias", bias, (n,), *FLOATS, torch.float64)
    return (
        bias if bias is None or bias.dtype in (*FLOATS, dtype) else plan.cast(bias, torch.float32)
    )


def expect_input(x: Activations, format: Format, tensors: Tensors, shape: Shape) -> None:
    if (wanted := format.input_format(tensors, shape)) is None:
        raise ValueError(f"this {format.name} layer takes only floats, not {x.format}")
    if (x.format, x.shape[-1]) != (wanted, shape[1]):
        raise ValueError(
            f"this {format.name} layer takes {wanted} of width {shape[1]}, "
            f"but the producer made {x.format} of width {x.shape[-1]}"
        )
    x.check()


def _plan_linear(
    plan: PlanBuilder,
    input: Tensor,
    bias: Tensor | None,
    weight: list[Tensor],
    spec: str,
    n: int,
    k: int,
) -> Tensor:
    format, tensors = checked(weight, spec, n, k)
    expect_rows(f"this {format.name} layer", input, k)
    bias, shape = checked_bias(plan, bias, n, input.dtype), (*input.shape[:-1], n)
    if not input.numel():
        return plan.empty(shape, input.dtype)
    return plan.reshape(format.plan_linear(plan, plan.rows(input), tensors, bias, (n, k)), *shape)


def _plan_multiply(
    plan: PlanBuilder,
    input: Tensor,
    scales: Tensor,
    block_scales: Tensor | None,
    made: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    weight: list[Tensor],
    spec: str,
    n: int,
    k: int,
) -> Tensor:
    x = Activations(input, scales, block_scales, made, dtype)
    format, tensors = checked(weight, spec, n, k)
    expect_input(x, format, tensors, (n, k))
    bias = checked_bias(plan, bias, n, dtype)
    y = format.plan_multiply(plan, plan_matrix(plan, x), tensors, bias, dtype)
    return plan.reshape(y, *input.shape[:-1], n)


def _plan_gradient(
    plan: PlanBuilder, gradient: Tensor, weight: list[Tensor], spec: str, n: int, k: int
) -> Tensor:
    format, tensors = checked(weight, spec, n, k)
    return format.plan_gradient(plan, gradient, tensors, (n, k))


def _plan_decode(
    plan: PlanBuilder, dtype: torch.dtype, weight: list[Tensor], spec: str, n: int, k: int
) -> Tensor:
    format, tensors = checked(weight, spec, n, k)

    def decoded(tensors: Tensors) -> Tensor:
        return format.dequantize(tensors, (n, k)).to(
            dtype, copy=True, memory_format=torch.contiguous_format
        )

    return plan.call(decoded, tensors, into=plan.empty((n, k), dtype))


def _empty_product(x: Tensor, *rest: Any) -> Tensor:
    dtype = next((one for one in rest if isinstance(one, torch.dtype)), x.dtype)
    return x.new_empty((*x.shape[:-1], rest[-2]), dtype=dtype)


# The weight is frozen, even where a caller has asked for a gradient for each parameter.
_entry = partial(Entry, refuses_gradient=False)
_linear = _entry("linear", _plan_linear, _empty_product)
_multiply = _entry("multiply", _plan_multiply, _empty_product)
_input_gradient = _entry(
    "input_gradient", _plan_gradient, lambda rows, *rest: rows.new_empty(rows.shape[0], rest[-1])
)
_decode = _entry(
    "decode", _plan_decode, lambda dtype, weight, _, n, k: weight[0].new_empty(n, k, dtype=dtype)
)
