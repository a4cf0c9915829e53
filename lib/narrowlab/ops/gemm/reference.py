"""The specification of `scaled_gemm`."""

import torch
from torch import Tensor

from narrowlab.numerics.minifloat import decode_e4m3

# 1024 products of int8 values sum to at most 2²⁴, which fp32 holds exactly.
EXACT_RUN = 1024


def values(operand: Tensor) -> Tensor:
    """An int8, E4M3 (held as uint8) or float operand in fp32."""
    return decode_e4m3(operand) if operand.dtype == torch.uint8 else operand.float()


def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """(a·bᵀ)·(a_scales ⊗ b_scales) + bias for a (M, K) and b (N, K), rounded once to `dtype`.

    Integer operands are summed exactly.
    """
    if a.dtype == torch.int8:
        sums = a.new_zeros((a.shape[0], b.shape[0]), dtype=torch.int32)
        for a_run, b_run in zip(a.split(EXACT_RUN, 1), b.split(EXACT_RUN, 1), strict=True):
            sums += (a_run.float() @ b_run.float().T).int()
    else:
        sums = values(a) @ values(b).T
    y = sums.float().mul_(a_scales[:, None] * b_scales)
    return (y if bias is None else y.add_(bias)).to(dtype)
