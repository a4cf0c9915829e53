"""Quantizing a weight some rows at a time, where memory matters more than launches do."""

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Tensors
from narrowlab.formats.codecs import Nvfp4
from narrowlab.formats.scaled import Scaled
from narrowlab.nn.rows import row_keys
from narrowlab.numerics import hadamard, nvfp4, recovery

SLICES = 16  # whose fp32 copies then take less than the weight does in 16 bits
LEAST = 2**20  # values of a weight that is worth slicing


def count(weight: Tensor) -> int:
    return SLICES if weight.numel() >= LEAST else 1


def quantize(format: Format, weight: Tensor) -> Tensors:
    """What `format.quantize` gives, but for the last bit of a scale that a GPU has searched.

    A format with no declared layout gets all rows at once.
    """
    n, k = weight.shape
    layout = format.layout((n, k))
    if isinstance(format, Scaled) and isinstance(format.codec, Nvfp4):
        return _nvfp4(weight, format.block_size(k), format.codec.candidates)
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


def _nvfp4(weight: Tensor, block: int, candidates: nvfp4.Candidates) -> Tensors:
    """Each slice is rotated twice: for the scale of the whole tensor, and then for its codes."""
    slices = weight.chunk(2 * count(weight))

    def rotated(rows: Tensor) -> Tensor:
        return hadamard.rotate(rows.float().contiguous(), block)

    step, start = max(1, weight.numel() // nvfp4.BLOCK // recovery.SAMPLE), 0
    bounds, samples = list[Tensor](), list[Tensor]()
    for blocks in (rotated(rows).view(-1, nvfp4.BLOCK) for rows in slices):
        bounds += blocks.aminmax()
        samples.append(blocks[-start % step :: step].clone())
        start += len(blocks)
    scale = nvfp4.weight_scale(torch.stack(bounds), torch.cat(samples))
    pieces = [
        nvfp4.encode(rotated(rows) / scale, search=True, candidates=candidates) for rows in slices
    ]
    codes, block_scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return {"codes": codes, "block_scales": block_scales, "scale": scale}
