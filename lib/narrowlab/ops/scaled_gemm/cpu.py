"""Integer products on a CPU: in `csrc/int8_cpu.cpp`, or in oneDNN for many tokens."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import native
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import INTEGERS, Matrix
from narrowlab.runtime.builder import PlanBuilder

# The tokens for which our kernel is the faster: one tile of AMX, and as found on an EPYC with VNNI.
FEW_FOR_AMX, FEW_FOR_VNNI = 16, 48
BAND = 4096  # rows of the weight that oneDNN takes at a time


def is_unserved(_: Any, a: Matrix, *rest: Any) -> bool:
    return not a.is_integer


def is_few(_: Any, a: Matrix, *rest: Any) -> bool:
    few = FEW_FOR_AMX if torch.cpu.get_capabilities().get("amx_int8") else FEW_FOR_VNNI
    return not a.is_integer or a.rows <= few


def unpack(instruction_set: str, b: Matrix) -> Tensor:
    codes = b.codes.new_empty(b.rows, b.k, dtype=torch.int8)
    native.call_int8(instruction_set, "unpack", (b.codes, b.ratios, codes), *_sizes(b))
    return codes


def scaled_gemm(
    instruction_set: str, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    tensors, sizes = _epilogue(a, b, bias, dtype)
    native.call_int8(
        instruction_set, "gemm", (*tensors, a.codes, b.codes, b.ratios), *sizes, *_sizes(b)
    )
    return tensors[-1].to(dtype)


def onednn(plan: PlanBuilder, y: Tensor, a: Matrix, *rest: Any) -> None:
    require(a.is_integer and a.k > 1, "needs int8 operands, and K above 1")
    require(_has_exact_sums(), "needs a CPU on which oneDNN's sums do not saturate")
    native.plan_call("int8_cpu", "avx512_vnni", in_bands, plan, y, a, *rest)


@cache
def _has_exact_sums() -> bool:
    """They do with vpmaddubsw, to which an environment variable can hold it."""
    ends = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return bool((torch._int_mm(ends, ends.T) == 64 * 127**2).all())


def in_bands(
    instruction_set: str, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A band's sums and unpacked codes reuse memory, where whole ones would take fresh pages."""
    tensors, sizes = _epilogue(a, b, bias, dtype)
    for first in range(0, b.rows, BAND):
        rows = slice(first, first + BAND)
        band = b._replace(codes=b.codes[rows], ratios=None if b.ratios is None else b.ratios[rows])
        codes = band.codes if b.encoding == "int8" else unpack(instruction_set, band)
        sums = torch._int_mm(a.codes, codes.T)
        native.call_int8(instruction_set, "finish", (*tensors, sums), *sizes, first, band.rows)
    return tensors[-1].to(dtype)


def _epilogue(
    a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Its tensors, of which y is the last; and m and its sizes."""
    y = a.scales.new_empty(a.rows, b.rows, dtype=dtype if dtype in native.FLOATS else None)
    bias = native.readable(bias)
    sizes = a.rows, 0 if bias is None else bias.itemsize, y.itemsize, b.rows
    return (a.scales, b.scales, bias, y), sizes


def _sizes(b: Matrix) -> tuple[int, ...]:
    groups = 0 if b.ratios is None else b.ratios.shape[1]
    return b.rows, b.k, INTEGERS.index(b.encoding), b.bits, groups
