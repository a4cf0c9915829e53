"""The specifications of the decoding ops."""

import torch
from torch import Tensor

from narrowlab.numerics import integers, nvfp4, packing
from narrowlab.ops.gemm.reference import values

TERNARY = 1  # stands for five base-3 digits a byte, where a width in bits is asked for


def unpack_ints(packed: Tensor, ratios: Tensor | None, bits: int) -> Tensor:
    """Rows of `bits`-wide offset codes as int8, folded by (N, groups) `ratios` if given."""
    stored = packing.unpack_bits(packed, bits, packed.shape[1] * 8 // bits)
    codes = (stored - (2 ** (bits - 1) - 1)).view(torch.int8)
    return codes if ratios is None else integers.fold(codes, ratios)


def unpack_trits(packed: Tensor, ratios: Tensor, k: int) -> Tensor:
    """Rows of `k` ternary codes as int8, folded by (N, groups) `ratios`."""
    return integers.fold(packing.unpack_trits(packed, k).to(torch.int8) - 1, ratios)


def unpack_nvfp4(packed: Tensor, block_scales: Tensor) -> Tensor:
    """Code times block scale, exactly, in bf16."""
    return nvfp4.decode(packed, block_scales).bfloat16()


def scale_rows(operand: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A GEMM operand times its row scales, rounded once to `dtype`."""
    return (values(operand) * scales[:, None]).to(dtype)
