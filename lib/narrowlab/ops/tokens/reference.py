"""The specification of `quantize_tokens`."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import hadamard, integers, nvfp4
from narrowlab.numerics.minifloat import E4M3_MAX, encode_e4m3
from narrowlab.numerics.scales import row_scales

Grid = Literal["int8", "int4", "e4m3", "nvfp4"]
LIMITS: dict[Grid, float] = {"int8": 127, "int4": 7, "e4m3": E4M3_MAX, "nvfp4": nvfp4.LIMIT}


class Tokens(NamedTuple):
    """Quantized activations."""

    codes: Tensor  # (M, K) int8, (M, K) uint8 E4M3, or (M, K/2) uint8 NVFP4
    scales: Tensor  # (M,) fp32
    block_scales: Tensor | None = None  # (M, K/16) uint8 E4M3, for NVFP4 alone


def quantize_tokens(x: Tensor, grid: Grid, rotation: int) -> Tokens:
    """Rotate (M, K) `x` in blocks of `rotation`, round to its dtype, and quantize each row."""
    exact = hadamard.rotate(x.float(), rotation)
    rounded = exact.to(x.dtype).float()
    # Rotation can lift a value past the top of fp16. Such a value stays unrounded.
    values = torch.where(rounded.isinf(), exact, rounded)
    if grid in ("int8", "int4"):
        return Tokens(*integers.quantize_rows(values, int(LIMITS[grid])))
    scales = row_scales(values, LIMITS[grid])
    values /= scales[:, None]
    if grid == "e4m3":
        return Tokens(encode_e4m3(values), scales)
    packed, block_scales = nvfp4.encode(values)
    return Tokens(packed, scales, block_scales)
