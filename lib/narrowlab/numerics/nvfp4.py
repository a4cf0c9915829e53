"""NVFP4: E2M1 codes, two a byte with the even column low, and an E4M3 scale for each 16.

`encode` and `decode` leave the fp32 tensor or token scale to their callers.
"""

from collections.abc import Callable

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
LARGEST_CODE = 0x7E  # of E4M3; the next is NaN

# From amax/6 of shape (..., 1), the E4M3 codes (..., count) to try. The first wins ties.
Candidates = Callable[[Tensor], Tensor]


def wide_scales(full: Tensor) -> Tensor:
    """Every code from about 0.85 to 1.7 times `full`: a block may do best to end at 4, not 6."""
    steps = torch.arange(-2, 7, dtype=torch.int16, device=full.device)
    return (encode_e4m3(full) + steps).clamp_(0, LARGEST_CODE).to(torch.uint8)


def convrot_scales(full: Tensor) -> Tensor:
    """0.70, 0.75, … 1.10 times `full`, which give `convrot4` the very bytes of ai-toolkit."""
    return encode_e4m3(full * full.new_tensor([percent / 100 for percent in range(70, 111, 5)]))


def encode(
    x: Tensor, *, search: bool = False, candidates: Candidates = wide_scales
) -> tuple[Tensor, Tensor]:
    """Packed codes (..., K/2) and block scales (..., K/16) for fp32 `x`, both uint8.

    A block's scale is amax/6 or, with `search`, the best of its `candidates`.
    """
    blocks = x.unflatten(-1, (-1, BLOCK))
    full = divide(blocks.abs().amax(-1, keepdim=True), E2M1_MAX)
    scales = _search(blocks, candidates(full)) if search else encode_e4m3(full)
    return pack(_nibbles(blocks, decode_e4m3(scales)).flatten(-2)), scales.squeeze(-1)


def pack(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def power_of_two_above(scale: Tensor) -> Tensor:
    least = scale.cpu()
    return (least / torch.frexp(least).mantissa).to(scale.device)


def encode_weight(
    weight: Tensor,
    slices: int = 4,
    power_of_two: bool = False,
    candidates: Candidates = wide_scales,
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed codes, searched block scales, and the (1,) tensor scale of an (N, K) float weight.

    Rows go in `slices`, which bounds the fp32 copies that the search holds. With `power_of_two`,
    the tensor scale is rounded up to one.
    """
    bounds = torch.stack(weight.aminmax())
    if power_of_two:
        scale = power_of_two_above(row_scales(bounds.float()[None], LIMIT))
    else:
        scale = weight_scale(bounds, weight.reshape(-1, BLOCK))
    pieces = [
        encode(rows.float() / scale, search=True, candidates=candidates)
        for rows in weight.chunk(slices)
    ]
    codes, block_scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return codes, block_scales, scale


def weight_scale(bounds: Tensor, blocks: Tensor) -> Tensor:
    """The tensor scale of a weight whose extremes are among `bounds`, given some of its blocks."""
    scale = row_scales(bounds.float()[None], LIMIT)
    return recovery.tensor_scale(blocks, scale, lambda x: decode(*encode(x, search=True)))


def decode(packed: Tensor, block_scales: Tensor) -> Tensor:
    """Code times block scale, in fp32. Every such product is also exact in bf16."""
    values = decode_e2m1(torch.stack((packed & 15, packed >> 4), -1).flatten(-2))
    return values.unflatten(-1, (-1, BLOCK)).mul_(decode_e4m3(block_scales)[..., None]).flatten(-2)


def _nibbles(blocks: Tensor, scales: Tensor) -> Tensor:
    return encode_e2m1(blocks / torch.where(scales == 0, 1.0, scales))


def _search(blocks: Tensor, candidates: Tensor) -> Tensor:
    """In few operations, since on a GPU their launches take longer than their work."""
    magnitudes = blocks.abs()

    def error(scales: Tensor) -> Tensor:
        rounded = round_e2m1(magnitudes / torch.where(scales == 0, 1.0, scales))
        return rounded.mul_(scales).sub_(magnitudes).square_().sum(-1, keepdim=True)

    errors = torch.cat([error(scales) for scales in decode_e4m3(candidates).split(1, -1)], -1)
    return candidates.gather(-1, errors.argmin(-1, keepdim=True))
