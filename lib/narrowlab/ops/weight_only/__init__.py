"""16-bit activations times 4- or 8-bit weights, with bias and activation in the epilogue."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from narrowlab.ops import native
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.self_check import ROWS, first_rows
from narrowlab.ops.weight_only import cpu, cuda, reference
from narrowlab.ops.weight_only.reference import GATED, PackedWeight, activate, quantize
from narrowlab.runtime.builder import PlanBuilder

__all__ = ["PackedWeight", "dequantize", "linear", "quantize"]

# Chosen on an H200. Beyond this many tokens, decoding once and calling cuBLAS is faster.
FEW_TOKENS = 64


def _empty(
    plan: PlanBuilder, x: Tensor, weight: PackedWeight, _: Any, activation: str | None
) -> Tensor:
    return plan.empty((x.shape[0], weight.shape[0] // (2 if activation in GATED else 1)), x.dtype)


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
    Impl("mma", cuda.mma, lambda _, x, *rest: x.shape[0] > FEW_TOKENS),
    Impl("decoded", _decoded),
    Impl("simt", cuda.simt),
    *native.impls("codebook_cpu", cpu.linear),
    sample=_sample,
)
