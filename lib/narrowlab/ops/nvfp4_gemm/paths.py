"""NVFP4 on FP4 tensor cores, and exactly the same product on 16-bit ones."""

import torch
from torch import Tensor

from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops.decode import unpack_nvfp4
from narrowlab.ops.gemm import scaled_gemm


def native(
    a: Tensor,
    a_scales: Tensor,
    a_block_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    b_block_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    # The sums leave in fp32: before the token and tensor scales they would overflow fp16.
    sums = torch._scaled_mm(
        a.view(torch.float4_e2m1fn_x2),
        b.view(torch.float4_e2m1fn_x2).T,
        swizzle(a_block_scales).flatten().view(torch.float8_e4m3fn),
        swizzle(b_block_scales).flatten().view(torch.float8_e4m3fn),
        out_dtype=torch.float32,
    )
    sums *= a_scales[:, None]
    y = torch.empty_like(sums, dtype=dtype)
    if bias is None:
        return torch.mul(sums, b_scales, out=y)
    return torch.addcmul(bias, sums, b_scales, out=y)


def decoded(
    a: Tensor,
    a_scales: Tensor,
    a_block_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    b_block_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    a, b = unpack_nvfp4(a, a_block_scales), unpack_nvfp4(b, b_block_scales)
    return scaled_gemm(a, a_scales, b, b_scales, bias, dtype)
