"""The product of two int8, E4M3 or bf16 matrices, with row scales and bias in its epilogue."""

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.gemm import reference
from narrowlab.runtime import nvrtc
from narrowlab.runtime.device import ADA, AMPERE, HOPPER, capability, lacks, multiprocessors

__all__ = ["scaled_gemm"]


def _why_not_wgmma(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> str | None:
    if a.dtype != torch.int8:
        return "needs int8 operands"
    if dtype == torch.float64 or (bias is not None and bias.dtype == torch.float64):
        return "does not take float64"
    if a.shape[1] % 16 or a.data_ptr() % 16 or b.data_ptr() % 16:
        return "needs rows aligned to 16 bytes"
    return nvrtc.why_unavailable() if capability(a.device) == HOPPER else "needs a Hopper GPU"


def _why_not_tiled(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> str | None:
    if dtype == torch.float64:
        return "does not take float64"
    return lacks(a.device, ADA if a.dtype == torch.uint8 else AMPERE)


def _why_not_tma(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> str | None:
    if capability(a.device) != HOPPER:
        return "needs a Hopper GPU"
    if dtype.itemsize != 2:
        return "needs a 16-bit output"
    if a.shape[1] % 16 or b.shape[0] % 8 or a.data_ptr() % 16 or b.data_ptr() % 16:
        return "needs rows aligned to 16 bytes"
    if a.shape[0] <= 64 or a.shape[0] * b.shape[0] < 128 * 128 * multiprocessors(a.device):
        return "needs enough large tiles to fill the GPU"
    return None


def _why_not_scaled_mm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> str | None:
    if a.dtype != torch.uint8:
        return "needs FP8 operands"
    if dtype != torch.bfloat16 or (bias is not None and bias.dtype != dtype):
        return "needs a bf16 output and bias"
    pointers = (a, a_scales, b, b_scales) if bias is None else (a, a_scales, b, b_scales, bias)
    if a.shape[1] % 16 or b.shape[0] % 16 or any(part.data_ptr() % 16 for part in pointers):
        return "needs rows aligned to 16 bytes, and N a multiple of 16"
    return lacks(a.device, ADA)


scaled_gemm = Op(
    "gemm",
    reference.scaled_gemm,
    Impl("wgmma", f"{__name__}.wgmma:scaled_gemm", _why_not_wgmma),
    Impl("scaled_mm", f"{__name__}.scaled_mm:scaled_gemm", _why_not_scaled_mm),
    Impl("triton_tma", f"{__name__}.triton_tma:scaled_gemm", _why_not_tma),
    Impl("triton", f"{__name__}.triton_tiled:scaled_gemm", _why_not_tiled),
    arithmetic=True,
)
