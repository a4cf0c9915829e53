"""The product of two quantized matrices, with row scales and bias in its epilogue."""

from functools import partial
from typing import Any

from narrowlab.ops import native
from narrowlab.ops.decoding import MANY, planner, streamed, tiled
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import cpu, packed, reference, scaled_mm, wgmma
from narrowlab.runtime.target import Target

__all__ = ["FEW_PLAIN", "scaled_gemm"]

FEW_PLAIN = 8  # the tokens for which plain int8 weights are best streamed


def _is_small(target: Target, a: Matrix, b: Matrix, *_: Any) -> bool:
    """Then a call of torch's costs the host more than its kernel can save."""
    return a.encoding != "nvfp4" and (a.rows <= 16 or a.rows * b.rows * a.k <= 2**30)


def _is_beyond(most: int, most_plain: int, target: Target, a: Matrix, b: Matrix, *_: Any) -> bool:
    """Plain int8 weights have nothing to decode, and are better off in the GEMM sooner."""
    return not a.is_integer or a.rows > (most_plain if b.encoding == "int8" else most)


scaled_gemm = Op(
    "gemm",
    reference.scaled_gemm,
    lambda plan, a, b, bias, dtype: plan.empty((a.rows, b.rows), dtype),
    Impl("gemv", planner(streamed, packed.product), partial(_is_beyond, 16, FEW_PLAIN)),
    Impl("tiled", planner(tiled, packed.product), partial(_is_beyond, MANY, 0)),
    Impl("wgmma", wgmma.scaled_gemm, lambda _, a, *rest: not a.is_integer),
    Impl("scaled_mm", scaled_mm.scaled_gemm, _is_small),
    Impl("triton_tma", in_triton(f"{__name__}.triton_tma:scaled_gemm")),
    Impl("triton", in_triton(f"{__name__}.triton_tiled:scaled_gemm")),
    Impl("onednn", cpu.onednn, cpu.is_few, device="cpu"),
    *native.impls("int8_cpu", cpu.scaled_gemm, skips=cpu.is_unserved),
    arithmetic=True,
)
