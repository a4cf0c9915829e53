"""A call of experts: its checks, and how autograd and `torch.compile` see it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.formats.base import Format
from narrowlab.formats.scaled import Scaled
from narrowlab.formats.weight_only import WeightOnly, packed
from narrowlab.nn import function
from narrowlab.nn.stacks import STACKS, gate_of
from narrowlab.numerics import hadamard
from narrowlab.ops import experts as ops
from narrowlab.ops import weight_only
from narrowlab.ops.arguments import FLOATS, BadArgument, expect, needs_gradient
from narrowlab.ops.entry import Entry
from narrowlab.ops.experts import Gate, Mixture, Stack, reference
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import dequantize
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import autocast_dtype, without_autocast


def why_not_stacked(format: Format) -> str | None:
    if type(format) is WeightOnly or format.name == "convrot8":
        return None
    return f"experts take w4a16, w8a16, int4g* or convrot8, and not {format.name}"


def mix(
    experts: Any, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
) -> Tensor:
    """What transformers' `experts` give, whether their stacks are dense or quantized."""
    if (dtype := autocast_dtype(x)) and x.dtype in FLOATS:
        x = x.to(dtype)
    (up, up_spec, _), (down, down_spec, sizes) = (_held(experts, key) for key in STACKS)
    biases = [
        getattr(experts, f"{key}_bias").detach() if experts.has_bias else None for key in STACKS
    ]
    gate: Any = gate_of(experts)
    layer = up, down, *biases, up_spec, down_spec, *sizes, *gate
    if not needs_gradient(x, shares):
        return _mix(x, chosen, shares, residual, *layer)
    y = _FrozenExperts.apply(x, chosen, shares, layer)
    return y if residual is None else y + residual


def _held(experts: Any, key: str) -> tuple[list[Tensor], str, tuple[int, ...]]:
    """A stack's tensors, their spec if it is quantized, and its (experts, N, K)."""
    stack = getattr(experts, key)
    if not isinstance(stack, Tensor):
        tensors = stack()
        return [*tensors.values()], function.spec_of(stack.format, tensors), stack.stacked_shape
    weight = stack.detach().mT if experts.is_transposed else stack.detach()
    return [weight], "", weight.shape


def _stack(stored: list[Tensor], bias: Tensor | None, spec: str, *shape: int) -> Stack:
    """From tensors or their stand-ins, which are contiguous."""
    count, n, k = shape
    if bias is not None:
        expect("the experts' bias", bias, (count, n), *FLOATS)
        bias = bias.view(-1)
    if not spec:
        expect("the experts' weight", stored[0], shape, *FLOATS)
        return Stack(stored[0].view(-1, k), bias)
    _, k = function.format_in(spec).padded((n, k))
    format, tensors = function.checked(stored, spec, count * n, k)
    if isinstance(format, Scaled):
        return Stack(format.codec.matrix(tensors, k), bias, format.block_size(k))
    return Stack(packed(tensors), bias)


def _mixture(up: Any, down: Any, up_bias: Any, down_bias: Any, *facts: Any) -> Mixture:
    up_spec, down_spec, count, width, inner, *gate = facts
    first = _stack(up, up_bias, up_spec, count, 2 * inner, width)
    return Mixture(
        count, first, _stack(down, down_bias, down_spec, count, width, inner), Gate(*gate)
    )


def _plan(
    plan: PlanBuilder,
    input: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    residual: Tensor | None,
    up: list[Tensor],
    down: list[Tensor],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_spec: str,
    down_spec: str,
    count: int,
    width: int,
    inner: int,
    activation: str,
    alpha: float,
    limit: float,
) -> Tensor:
    if top_k_index.ndim != 2 or not top_k_index.shape[1]:
        raise BadArgument(f"top_k_index must have a row for each token, not {top_k_index.shape}")
    expect("the experts' input", input, (top_k_index.shape[0], width), *FLOATS)
    expect("top_k_index", top_k_index, None, torch.int64, torch.int32)
    expect("top_k_weights", top_k_weights, top_k_index.shape, *FLOATS)
    if residual is not None:
        expect("residual", residual, input.shape, input.dtype)
    facts = up_spec, down_spec, count, width, inner, activation, alpha, limit
    mixture = _mixture(*plan.dense((up, down, up_bias, down_bias)), *facts)
    chosen = plan.cast(top_k_index, torch.int64)
    return ops.mix.plan(plan, input, chosen, top_k_weights, mixture, residual)


_mix = Entry("experts", _plan, lambda x, *_: x.new_empty(x.shape), refuses_gradient=False)


class _FrozenExperts(torch.autograd.Function):
    """Nothing is kept but the inputs. The backward pass decodes one expert at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, shares: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, chosen, shares)
        return _mix(x, chosen, shares, None, *layer)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_shares = _gradients(gradient, *ctx.saved_tensors, ctx.layer)
        return for_x, None, for_shares, None


@torch.compiler.disable
def _gradients(
    gradient: Tensor, x: Tensor, chosen: Tensor, shares: Tensor, layer: Any
) -> tuple[Tensor, Tensor]:
    """Quantizing activations counts as the identity."""
    up, down, *rest = layer
    mixture = _mixture(*([one.contiguous() for one in own] for own in (up, down)), *rest)
    for_x, for_shares = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(shares)
    for expert, rows in reference.routes(chosen, mixture.experts):
        given = [one[rows].detach().requires_grad_() for one in (x, shares)]
        own = chosen[rows].where(chosen[rows] == expert, -1)
        with torch.enable_grad(), without_autocast(x.device):
            y = reference.mix(given[0], own, given[1], mixture, multiply=_decoded_product)
        found = torch.autograd.grad(y, given, gradient[rows])
        for_x[rows] += found[0]
        for_shares[rows] += found[1]
    return for_x.to(x.dtype), for_shares


def _decoded_product(x: Tensor, stack: Stack) -> Tensor:
    weight, bias, rotation = stack
    with torch.no_grad():
        if isinstance(weight, Matrix):
            weight = hadamard.rotate(dequantize(weight, torch.float32), rotation)
        elif isinstance(weight, weight_only.PackedWeight):
            weight = weight_only.dequantize(weight, x.dtype)
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
