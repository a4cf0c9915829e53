"""Quantizing a weight some rows at a time, where memory matters more than launches do."""

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Tensors
from narrowlab.nn.rows import row_keys

SLICES = 16  # whose fp32 copies then take less than the weight does in 16 bits
LEAST = 2**20  # values of a weight that is worth slicing


def count(weight: Tensor) -> int:
    return SLICES if weight.numel() >= LEAST else 1


def quantize(format: Format, weight: Tensor) -> Tensors:
    """What `format.quantize` gives. A format with a scale over all rows gets them all at once."""
    n, k = weight.shape
    layout = format.layout((n, k))
    if not layout or "block_scales" in layout:
        return format.quantize(weight)
    tensors = {
        key: torch.empty(layout[key].shape, dtype=layout[key].dtype, device=weight.device)
        for key in row_keys(format, k)
    }
    places = {key: one.view(n, -1).chunk(count(weight)) for key, one in tensors.items()}
    for index, rows in enumerate(weight.chunk(count(weight))):
        piece = format.quantize(rows)
        for key in places:
            places[key][index].copy_(piece[key].view(len(rows), -1))
    return piece | tensors
