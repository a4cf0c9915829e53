"""The specifications of `rotate` and `quantize`."""

import torch
from torch import Tensor

from narrowlab.numerics import lloyd_max, sylvester

ACTIVATION_BITS = 4
SMALLEST_NORM = 1e-10


def rotate(x: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    """(M, K) `x` rotated in fp32, and rounded once to its dtype."""
    return sylvester.rotate(x, permutation, signs).to(x.dtype)


def quantize(x: Tensor, permutation: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Each rotated token, over its norm, as the int8 levels of its nearest 4-bit centroids.

    Also one fp32 scale a token: its norm times the unit of those levels.
    """
    book = lloyd_max.codebook(ACTIVATION_BITS, x.shape[1])
    norms = x.float().square().sum(1).sqrt_()
    unit = sylvester.rotate(x, permutation, signs).div_(norms[:, None] + SMALLEST_NORM)
    nearest = torch.bucketize(unit, unit.new_tensor(book.boundaries), out_int32=True)
    levels = x.new_tensor(book.levels, dtype=torch.int8)
    return levels.index_select(0, nearest.flatten()).view(x.shape), norms.mul_(book.step)
