"""Some rows of a stored weight, as a stored weight of their own."""

from collections.abc import Iterable

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import swizzle, unswizzle


def take_rows(
    format: Format, tensors: Tensors, by_row: Iterable[str], n: int, ids: Tensor
) -> Tensors:
    """`by_row` are the format's `row_keys`, and `n` is the number of rows that `tensors` hold."""
    taken = dict(tensors)
    for key in by_row:
        tensor = tensors[key]
        if key == "block_scales" and isinstance(format, WeightOnly):
            tiles = tensor.view(-1, tensor.shape[1] // 4, 32, 4, 4)
            taken[key] = swizzle(tiles[ids // 128, :, ids % 32, ids % 128 // 32].flatten(1))
        else:  # a codebook's rows are one stream
            taken[key] = tensor.view(n, -1).index_select(0, ids).view(-1, *tensor.shape[1:])
    return taken


def join_rows(format: Format, parts: list[Tensors], by_row: Iterable[str], shape: Shape) -> Tensors:
    """One weight from `parts`, which each have this `shape`, and agree in what serves all rows."""
    joined, (n, k) = dict(parts[0]), shape
    for key in by_row:
        if key == "block_scales" and isinstance(format, WeightOnly):
            plain = [unswizzle(part[key], n, k // nvfp4.BLOCK) for part in parts]
            joined[key] = swizzle(torch.cat(plain))
        else:
            joined[key] = torch.cat([part[key] for part in parts])
    return joined


def row_keys(format: Format, k: int) -> list[str]:
    """The tensors that have a part for each row. The others serve all rows."""
    few, many = (format.layout((n, k)) or {} for n in (128, 256))
    return [key for key in few if few[key] != many[key]]
