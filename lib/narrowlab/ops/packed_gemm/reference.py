"""The specification of `packed_gemm`."""

from types import ModuleType

import torch
from torch import Tensor

from narrowlab.ops.decode import reference as decode
from narrowlab.ops.gemm import reference as gemm


def packed_gemm(
    a: Tensor,
    a_scales: Tensor,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    decoders: ModuleType = decode,
    products: ModuleType = gemm,
) -> Tensor:
    """int8 `codes` are the operand itself. uint8 ones are packed, at `bits` or as TERNARY."""
    if bits == decode.TERNARY:
        codes = decoders.unpack_trits(codes, ratios, a.shape[1])
    elif codes.dtype == torch.uint8:
        codes = decoders.unpack_ints(codes, ratios, bits)
    return products.scaled_gemm(a, a_scales, codes, b_scales, bias, dtype)
