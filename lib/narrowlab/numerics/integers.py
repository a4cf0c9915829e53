"""Symmetric integer grids from −limit to +limit."""

import torch
from torch import Tensor

from narrowlab.numerics.scales import SMALLEST_SCALE, divide, row_scales

INT8_LIMIT = 127


def round_to_grid(x: Tensor, limit: int) -> Tensor:
    """Round to the nearest integer, ties to even, and saturate. The result is still a float."""
    return x.round().clamp_(-limit, limit)


def quantize_rows(x: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """int8 codes for fp32 `x`, and one fp32 scale a row."""
    scales = row_scales(x, limit)
    return round_to_grid(x / scales[..., None], limit).to(torch.int8), scales


def quantize_searched(groups: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Like `quantize_rows`, but clipping outliers where that lowers the squared error.

    Sixteen fractions of amax/limit compete; two least-squares steps then refine the winner.
    """
    amax = groups.abs().amax(-1, keepdim=True)
    full = divide(torch.where(amax == 0, 1.0, amax), limit).clamp(min=SMALLEST_SCALE)
    scales, least = full, torch.full_like(full, torch.inf)
    for step in range(16):
        fraction = 0.2 + 0.8 * step / 15
        candidate = full * fraction
        codes = round_to_grid(groups / candidate, limit)
        error = codes.mul_(candidate).sub_(groups).square_().sum(-1, keepdim=True)
        scales = torch.where(error < least, candidate, scales)
        least = torch.minimum(error, least)
    for _ in range(2):
        codes = round_to_grid(groups / scales, limit)
        along = (groups * codes).sum(-1, keepdim=True)
        energy = codes.square_().sum(-1, keepdim=True)
        scales = torch.where((along > 0) & (energy > 0), along / energy, scales)
    return round_to_grid(groups / scales, limit).to(torch.int8), scales.squeeze(-1)


def fold(codes: Tensor, ratios: Tensor) -> Tensor:
    """Stretch each group of narrow (N, K) codes onto int8 by its entry in (N, groups) `ratios`."""
    stretched = codes.unflatten(-1, (ratios.shape[-1], -1)) * ratios[..., None]
    return round_to_grid(stretched, INT8_LIMIT).to(torch.int8).flatten(-2)
