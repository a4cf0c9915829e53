"""Tokens through the experts that a router has chosen for each, and that choice itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import weight_only
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.experts import cuda, reference
from narrowlab.ops.experts.reference import Gate, Mixture, Stack
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.target import Target

__all__ = ["Gate", "Mixture", "Stack", "choose", "mix"]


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


def _would_repeat(
    target: Target, x: Tensor, chosen: Tensor, _: Tensor, mixture: Mixture, *__: Any
) -> bool:
    """Whether many pairs would read an expert that another reads too."""
    return x.shape[0] > 1 and 2 * chosen.numel() > mixture.experts


def _fills_tiles(
    target: Target, x: Tensor, chosen: Tensor, _: Tensor, mixture: Mixture, *__: Any
) -> bool:
    return chosen.numel() > 4 * mixture.experts and cuda.is_narrow(mixture)


def _sample(
    x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture, residual: Tensor | None
) -> tuple[Any, ...]:
    cut = None if residual is None else residual[:ROWS]
    return x[:ROWS], chosen[:ROWS], shares[:ROWS], mixture, cut


mix = Op(
    "experts",
    reference.mix,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("unsorted", cuda.unsorted, _would_repeat),
    Impl("mma", partial(cuda.grouped, False), _fills_tiles),
    Impl("tiled", partial(cuda.grouped, True)),
    Impl("looped", _looped, device="cpu"),
    sample=_sample,
)
choose = Op(
    "choose",
    reference.choose,
    lambda plan, logits, top_k, _: [
        plan.empty((logits.shape[0], top_k), dtype) for dtype in (torch.int64, torch.float32)
    ],
    Impl("cuda", cuda.choose),
)
