"""16-bit activations times 4- or 8-bit weights, with bias and activation in the epilogue."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from narrowlab.ops import native
from narrowlab.ops.decoding import MANY, few, planner, streamed, tiled
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.self_check import ROWS, first_rows
from narrowlab.ops.weight_only import cpu, cuda, reference
from narrowlab.ops.weight_only.reference import GATED, PackedWeight, activate, quantize
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

__all__ = ["PackedWeight", "dequantize", "linear", "quantize"]


def _empty(
    plan: PlanBuilder, x: Tensor, weight: PackedWeight, _: Any, activation: str | None
) -> Tensor:
    return plan.empty((x.shape[0], weight.shape[0] // (2 if activation in GATED else 1)), x.dtype)


def _are_not_few(target: Target, x: Tensor, weight: PackedWeight, *_: Any) -> bool:
    """Tiles gather NVFP4's scales slowly, so streaming also wins while it takes one wave."""
    n, k = weight.shape
    is_one_wave = weight.block_scales is not None and n <= 32 * target.multiprocessors
    return x.shape[0] > few(n * k, weight.codes.shape[1] == k or is_one_wave)


def _are_many(target: Target, x: Tensor, *_: Any) -> bool:
    """Hopper decodes while its tensor cores work, and keeps up with cuBLAS at any length."""
    return x.shape[0] > MANY and target.capability != HOPPER


def _decoded(plan: PlanBuilder, y: Tensor, x: Tensor, weight: PackedWeight, *rest: Any) -> None:
    """The decoded weight, rounded to the dtype of `x`, lives for this call only."""
    cuda.dequantize(plan, values := plan.empty(weight.shape, x.dtype), weight, x.dtype)
    plan.call(_dense, x, values, *rest, into=y)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return activate(functional.linear(x, weight, bias), activation)


def _sample(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    """A gated output needs rows from both halves of the weight."""
    return (x[:ROWS], *rest) if rest[-1] in GATED else first_rows(x, *rest)


dequantize = Op(
    "dequantize",
    reference.dequantize,
    lambda plan, weight, dtype: plan.empty(weight.shape, dtype),
    Impl("cuda", cuda.dequantize),
)
linear = Op(
    "linear",
    reference.linear,
    _empty,
    Impl("mma", planner(streamed, cuda.product), _are_not_few),
    Impl("tiled", planner(tiled, cuda.product), _are_many),
    Impl("decoded", _decoded),
    Impl("simt", planner(cuda.simt, cuda.product)),
    *native.impls("codebook_cpu", cpu.linear),
    sample=_sample,
)
