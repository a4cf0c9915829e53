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


def empty_tokens(x: Tensor, grid: Grid) -> Tokens:
    (m, k), device = x.shape, x.device
    scales = torch.empty(m, dtype=torch.float32, device=device)
    if grid != "nvfp4":
        dtype = torch.uint8 if grid == "e4m3" else torch.int8
        return Tokens(torch.empty(m, k, dtype=dtype, device=device), scales)
    codes = torch.empty(m, k // 2, dtype=torch.uint8, device=device)
    return Tokens(codes, scales, codes.new_empty(m, k // nvfp4.BLOCK))


def quantize_tokens(x: Tensor, grid: Grid, rotation: int) -> Tokens:
    """Rotate (M, K) `x` in blocks of `rotation`, round to its dtype, and quantize each row."""
    values = rotate_and_round(x, rotation)
    scales = row_scales(values, LIMITS[grid])
    codes, block_scales = encode(values / scales[:, None], grid)
    return Tokens(codes, scales, block_scales)


def rotate_and_round(x: Tensor, rotation: int) -> Tensor:
    """In fp32. Rotation can lift a value past the top of fp16, and such a value stays unrounded."""
    exact = hadamard.rotate(x.float(), rotation)
    rounded = exact.to(x.dtype).float()
    return torch.where(rounded.isinf(), exact, rounded)


def encode(scaled: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
    """The codes of fp32 values, and any block scales."""
    if grid == "nvfp4":
        return nvfp4.encode(scaled)
    if grid == "e4m3":
        return encode_e4m3(scaled), None
    return integers.round_to_grid(scaled, int(LIMITS[grid])).to(torch.int8), None
