"""Tokens through the experts that a router has chosen for each, and that choice itself."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import weight_only
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.experts import reference
from narrowlab.ops.experts.reference import Gate, Mixture, Stack
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder

__all__ = ["Gate", "Mixture", "Stack", "mix"]


def _product(x: Tensor, stack: Stack) -> Tensor:
    weight, bias, rotation = stack
    if isinstance(weight, Matrix):
        return scaled_gemm(quantize_tokens(x, "int8", rotation), weight, bias, torch.float32)
    if isinstance(weight, weight_only.PackedWeight):
        return weight_only.linear(x.float(), weight, None if bias is None else bias.float(), None)
    return reference.product(x, stack)


def _looped(plan: PlanBuilder, y: Tensor, *arguments: Any) -> None:
    """Each expert that has tokens is two calls of a linear layer's kernels."""
    plan.call(reference.mix, *arguments, _product, into=y)


def _sample(
    x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture, residual: Tensor | None
) -> tuple[Any, ...]:
    cut = None if residual is None else residual[:ROWS]
    return x[:ROWS], chosen[:ROWS], shares[:ROWS], mixture, cut


mix = Op(
    "experts",
    reference.mix,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("looped", _looped, device="cpu"),
    sample=_sample,
)
