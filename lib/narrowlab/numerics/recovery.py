"""Finding the scales of a weight that was decoded from the same format, so that it comes back.

The usual rules would pick slightly different ones, and round the weight a second time. Any other
weight fails these tests, and keeps the usual scales.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowlab.numerics.integers import INT8_LIMIT, quantize_rows

SAMPLE = 256  # values of a row, or blocks of a tensor


def folded_groups(groups: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those rows of (N, groups, size) that `fold` can give exactly, as their indices, their
    codes up to ±`limit`, their scales and their groups' ratios."""
    rows = groups.flatten(1)
    folded, scales = quantize_rows(rows, INT8_LIMIT)
    # In steps of int8, rounding to bf16 leaves about 0.07, and any other row is 0.29 away.
    distances = (rows / scales[:, None]).sub_(folded).square_().mean(1).sqrt_()
    (index,) = ((distances < 0.15) & folded.any(1)).nonzero(as_tuple=True)
    folded = folded[index].view(-1, *groups.shape[1:]).float()
    sizes = folded.abs()
    top = sizes.amax(-1, keepdim=True)
    codes, ratios, found = sizes, torch.ones_like(top), top <= limit
    offsets = sorted((step / 16 for step in range(-8, 9)), key=abs)
    for guess in ((top + offset) / end for end in (limit, limit - 1) for offset in offsets):
        if found.all():
            break
        trial = (sizes / guess).round_()
        low = torch.where(sizes > 0, (sizes - 0.5) / trial, 0).amax(-1, keepdim=True)
        high = ((sizes + 0.5) / trial).amin(-1, keepdim=True)
        fits = ~found & (low < high * (1 - 2**-20))
        codes, ratios = torch.where(fits, trial, codes), torch.where(fits, (low + high) / 2, ratios)
        found |= fits
    whole = found.flatten(1).all(1)
    signed = (codes * folded.sign()).to(torch.int8)
    return index[whole], signed[whole], scales[index[whole]], ratios[whole].squeeze(-1)


def tensor_scale(blocks: Tensor, scale: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """For NVFP4 `blocks`, whose largest block scale the search may have put below 448."""
    sample = blocks[:: max(1, len(blocks) // SAMPLE)].float()
    scales = scale * scale.new_tensor([448 / top for top in range(448, 256, -32)])
    units = sample / scales[:, None, None]
    errors = (rounded(units) - units).square().sum((1, 2))
    fits = errors <= 2**-14 * units.square().sum((1, 2))
    return scales.gather(0, fits.to(torch.uint8).argmax(0, keepdim=True))  # the first, or else 448


def row_norms(rows: Tensor, norms: Tensor, boundaries: Tensor, values: Tensor) -> Tensor:
    """For rows of a codebook's `values`, which are shorter than the norm that was stored."""
    sample = rows[:, :: max(1, rows.shape[1] // SAMPLE)].contiguous()
    # About 0.4 of the codebook's own error, which leaves room for a small update to the weight.
    least = (0.56 / len(values)) ** 2 * sample.square().sum(1)
    for fitted in (norms, rows.abs().amax(1) / values[-1]):  # the second if it clipped outliers
        for _ in range(2):
            nearest = values[torch.bucketize(sample / fitted[:, None], boundaries)]
            fitted = (sample * nearest).sum(1) / nearest.square().sum(1)
        error = (nearest * fitted[:, None] - sample).square_().sum(1)
        norms, least = torch.where(error < least, fitted, norms), torch.fmin(error, least)
    return norms
