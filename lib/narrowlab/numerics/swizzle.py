"""The 128×4 tiling of block scales that Blackwell's tensor cores and ComfyUI's files use."""

from torch import Tensor
from torch.nn.functional import pad


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    """The shape rounded up to whole tiles."""
    return rows + -rows % 128, columns + -columns % 4


def swizzle(scales: Tensor) -> Tensor:
    """(rows, columns) uint8 scales in tile order, in their padded shape. Padding is zero."""
    rows, columns = padded_shape(*scales.shape)
    padded = pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    tiles = padded.reshape(rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """The (rows, columns) scales that `swizzle` was given."""
    all_rows, all_columns = padded_shape(rows, columns)
    tiles = swizzled.reshape(all_rows // 128, all_columns // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(all_rows, all_columns)[:rows, :columns].contiguous()
