"""FP8 and FP4 through PyTorch's own scaled GEMM."""

import torch
from torch import Tensor

from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA, BLACKWELL

FP8, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def scaled_gemm(
    plan: PlanBuilder, y: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> None:
    require(a.encoding in ("e4m3", "nvfp4"), "needs FP8 or NVFP4 operands")
    require(
        b.codes.shape[1] % 16 == b.rows % 16 == 0, "needs N, and a row's bytes, divisible by 16"
    )
    reason = plan.target.lacks(ADA if a.encoding == "e4m3" else BLACKWELL)
    require(not reason, str(reason))
    if a.encoding == "nvfp4":
        plan.call(_nvfp4, *plan.dense((a, b)), bias, dtype, into=y)
        return
    require(
        dtype == torch.bfloat16 and (bias is None or bias.dtype == dtype),
        "needs a bf16 output and bias",
    )
    plan.call(_fp8, *map(plan.dense, (a.codes, b.codes, a.scales, b.scales, bias)), into=y)


def _fp8(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None) -> Tensor:
    operands = a.view(FP8), b.view(FP8).T, a_scales[:, None], b_scales[None, :]
    return torch._scaled_mm(*operands, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def _nvfp4(a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert a.block_scales is not None and b.block_scales is not None
    blocks = [swizzle(one).flatten().view(FP8) for one in (a.block_scales, b.block_scales)]
    # The sums leave in fp32: before the token and tensor scales they would overflow fp16.
    sums = torch._scaled_mm(
        a.codes.view(FP4), b.codes.view(FP4).T, blocks[0], blocks[1], out_dtype=torch.float32
    )
    sums *= a.scales[:, None]
    y = torch.empty_like(sums, dtype=dtype)
    if bias is None:
        return torch.mul(sums, b.scales, out=y)
    return torch.addcmul(bias, sums, b.scales, out=y)
