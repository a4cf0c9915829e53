"""NVFP4: E2M1 codes, two a byte with the even column low, and an E4M3 scale for each 16.

`encode` and `decode` leave the fp32 tensor or token scale to their callers.
"""

import torch
from torch import Tensor

from narrowlab.numerics import recovery
from narrowlab.numerics.minifloat import (
    E2M1_MAX,
    E4M3_MAX,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
    round_e2m1,
)
from narrowlab.numerics.scales import divide, row_scales

BLOCK = 16
LIMIT = E2M1_MAX * E4M3_MAX
FRACTIONS = [percent / 100 for percent in range(70, 111, 5)]  # of amax/6; the first wins ties


def encode(x: Tensor, *, search: bool = False) -> tuple[Tensor, Tensor]:
    """Packed codes (..., K/2) and block scales (..., K/16) for fp32 `x`, both uint8.

    With `search`, each block takes the best of nine scales around amax/6.
    """
    blocks = x.unflatten(-1, (-1, BLOCK))
    full = divide(blocks.abs().amax(-1, keepdim=True), E2M1_MAX)
    scales = _search(blocks, full) if search else encode_e4m3(full)
    nibbles = _nibbles(blocks, decode_e4m3(scales)).flatten(-2)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales.squeeze(-1)


def encode_weight(
    weight: Tensor, slices: int = 4, power_of_two: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed codes, searched block scales, and the (1,) tensor scale of an (N, K) float weight.

    Rows go in `slices`, which bounds the fp32 copies that the search holds. With `power_of_two`,
    the tensor scale is rounded up to one.
    """
    bounds = torch.stack(weight.aminmax())
    if power_of_two:
        least = row_scales(bounds.float()[None], LIMIT).cpu()
        scale = (least / torch.frexp(least).mantissa).to(weight.device)
    else:
        scale = weight_scale(bounds, weight.reshape(-1, BLOCK))
    pieces = [encode(rows.float() / scale, search=True) for rows in weight.chunk(slices)]
    codes, block_scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return codes, block_scales, scale


def weight_scale(bounds: Tensor, blocks: Tensor) -> Tensor:
    """The tensor scale of a weight whose extremes are among `bounds`, given some of its blocks."""
    scale = row_scales(bounds.float()[None], LIMIT)
    return recovery.tensor_scale(blocks, scale, lambda x: decode(*encode(x)))


def decode(packed: Tensor, block_scales: Tensor) -> Tensor:
    """Code times block scale, in fp32. Every such product is also exact in bf16."""
    values = decode_e2m1(torch.stack((packed & 15, packed >> 4), -1).flatten(-2))
    return values.unflatten(-1, (-1, BLOCK)).mul_(decode_e4m3(block_scales)[..., None]).flatten(-2)


def _nibbles(blocks: Tensor, scales: Tensor) -> Tensor:
    return encode_e2m1(blocks / torch.where(scales == 0, 1.0, scales))


def _search(blocks: Tensor, full: Tensor) -> Tensor:
    """In few operations, since on a GPU their launches take longer than their work."""
    candidates = encode_e4m3(full * full.new_tensor(FRACTIONS))
    magnitudes = blocks.abs()

    def error(scales: Tensor) -> Tensor:
        rounded = round_e2m1(magnitudes / torch.where(scales == 0, 1.0, scales))
        return rounded.mul_(scales).sub_(magnitudes).square_().sum(-1, keepdim=True)

    errors = torch.cat([error(scales) for scales in decode_e4m3(candidates).split(1, -1)], -1)
    return candidates.gather(-1, errors.argmin(-1, keepdim=True))
