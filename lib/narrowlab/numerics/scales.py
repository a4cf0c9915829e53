"""Scales that map the largest magnitude onto the end of a grid."""

import torch
from torch import Tensor

# Keeps every reciprocal finite, also after a block scale of 2⁻⁹ multiplies it.
SMALLEST_SCALE = 2.0**-100


def divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. Given a Python number, CUDA would multiply by its reciprocal instead."""
    return x / x.new_full((), divisor)


def row_scales(x: Tensor, limit: float) -> Tensor:
    """amax/limit over the last dimension, which is dropped; 1 where all values are zero."""
    low, high = torch.aminmax(x, dim=-1)
    amax = torch.maximum(-low, high)
    return torch.where(amax == 0, 1.0, divide(amax, limit).clamp(min=SMALLEST_SCALE))
