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
    return _product(instruction_set, "gemm", a, b, bias, dtype, (a.codes, b.codes, b.ratios))


def onednn(plan: PlanBuilder, y: Tensor, a: Matrix, *rest: Any) -> None:
    require(a.is_integer and min(*y.shape, a.k) > 1, "needs int8 operands, and no size of 1")
    require(_has_exact_sums(), "needs a CPU on which oneDNN's sums do not saturate")
    native.plan_call("int8_cpu", "avx512_vnni", _onednn, plan, y, a, *rest)


@cache
def _has_exact_sums() -> bool:
    """They do with vpmaddubsw, to which an environment variable can hold it."""
    ends = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return bool((torch._int_mm(ends, ends.T) == 64 * 127**2).all())


def _onednn(
    instruction_set: str, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    sums = torch._int_mm(
        a.codes, (b.codes if b.encoding == "int8" else unpack(instruction_set, b)).T
    )
    return _product(instruction_set, "finish", a, b, bias, dtype, (sums,))


def _product(
    instruction_set: str,
    function: str,
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    operands: tuple[Tensor | None, ...],
) -> Tensor:
    y = a.scales.new_empty(a.rows, b.rows, dtype=dtype if dtype in native.FLOATS else None)
    bias = native.readable(bias)
    sizes = a.rows, 0 if bias is None else bias.itemsize, y.itemsize, b.rows, *_sizes(b)
    native.call_int8(instruction_set, function, (a.scales, b.scales, bias, y, *operands), *sizes)
    return y if y.dtype == dtype else y.to(dtype)


def _sizes(b: Matrix) -> tuple[int, ...]:
    groups = 0 if b.ratios is None else b.ratios.shape[1]
    return b.rows, b.k, INTEGERS.index(b.encoding), b.bits, groups
