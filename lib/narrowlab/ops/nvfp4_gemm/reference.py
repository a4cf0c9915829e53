"""The specification of `nvfp4_gemm`."""

import torch
from torch import Tensor

from narrowlab.numerics import nvfp4
from narrowlab.ops.gemm.reference import scaled_gemm


def nvfp4_gemm(
    a: Tensor,
    a_scales: Tensor,
    a_block_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    b_block_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`scaled_gemm` for packed NVFP4 operands, whose block scales are not swizzled."""
    a, b = nvfp4.decode(a, a_block_scales), nvfp4.decode(b, b_block_scales)
    return scaled_gemm(a, a_scales, b, b_scales, bias, dtype)
