"""The specification of `packed_gemv`."""

import torch
from torch import Tensor

from narrowlab.ops.decode.reference import TERNARY, unpack_ints, unpack_trits
from narrowlab.ops.gemm.reference import scaled_gemm


def packed_gemv(
    a: Tensor,
    a_scales: Tensor,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """int8 `codes` are the operand itself. uint8 ones are packed, at `bits` or as TERNARY."""
    if bits == TERNARY and ratios is not None:
        codes = unpack_trits(codes, ratios, a.shape[1])
    elif codes.dtype == torch.uint8:
        codes = unpack_ints(codes, ratios, bits)
    return scaled_gemm(a, a_scales, codes, b_scales, bias, dtype)
