"""Quantizing activations: a norm or an activation, modulation, rotation and rounding, in one pass.

A layer's own `quantize_tokens` is a producer with only the last two.
"""

from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import native
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import cpu, cuda, reference
from narrowlab.ops.quantize.spec import (
    ActivationType,
    Operands,
    Spec,
    as_matrix,
    output_layout,
    produced_shape,
)
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder

__all__ = ["ActivationType", "produce", "quantize_tokens"]


def _tokens(plan: PlanBuilder, x: Tensor, type: ActivationType, rotation: int) -> Matrix:
    layout = output_layout(x.shape, type, x.dtype, swizzled=False)
    return as_matrix(type, x.shape[1], *starmap(plan.empty, layout.values()))


def _produced(plan: PlanBuilder, x: Tensor, operands: Operands, spec: Spec) -> list[Tensor]:
    layout = output_layout(produced_shape(x, operands.passed), spec.type, spec.dtype)
    return [plan.empty(*slot) for slot in layout.values()]


def _sample(x: Tensor, operands: Operands, spec: Spec) -> tuple[Any, ...]:
    tokens = torch.arange(min(len(x), ROWS), device=x.device)
    cut = [
        one if one is None or one.ndim == 1 else one[tokens // (len(x) // len(one))]
        for one in operands
    ]
    return x[:ROWS], Operands(*cut), spec


quantize_tokens = Op(
    "quantize",
    reference.quantize_tokens,
    _tokens,
    Impl("cuda", cuda.quantize_tokens),
    Impl("triton", in_triton(f"{__name__}.triton_fused:quantize_tokens")),
    *native.impls("int8_cpu", cpu.quantize_tokens, skips=cpu.is_unserved),
)
produce = Op(
    "produce",
    reference.produce,
    _produced,
    Impl("cuda", cuda.produce),
    sample=_sample,
)
