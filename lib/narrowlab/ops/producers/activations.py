"""Quantized activations, and the names of their formats."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import hadamard, nvfp4
from narrowlab.numerics.swizzle import unswizzle
from narrowlab.ops.gemm.reference import values
from narrowlab.ops.producers.recipe import output_layout
from narrowlab.ops.tokens.reference import Grid, Tokens

GRIDS: dict[str, Grid] = {"fp8": "e4m3", "int8": "int8", "int4": "int4", "nvfp4": "nvfp4"}
ROTATED = "rotated_"
FORMATS = (*GRIDS, *(ROTATED + name for name in GRIDS))


def grid_and_rotation(format: str, d: int) -> tuple[Grid, int]:
    rotation = hadamard.block_size(d) if format.startswith(ROTATED) else 1
    return GRIDS[format.removeprefix(ROTATED)], rotation


def format_name(grid: Grid | None, rotation: int, d: int) -> str | None:
    """The inverse of `grid_and_rotation`, where there is one."""
    for name, its_grid in GRIDS.items():
        if its_grid == grid and rotation in (1, hadamard.block_size(d)):
            return name if rotation == 1 else ROTATED + name
    return None


class Activations(NamedTuple):
    """What a producer makes of x (..., D), and what a quantized layer accepts in place of x."""

    codes: Tensor  # (..., D) int8, (..., D) uint8 E4M3, or (..., D/2) uint8 NVFP4
    scales: Tensor  # (...) fp32, one for each token
    block_scales: Tensor | None  # NVFP4 alone: uint8 E4M3 in the 128×4 swizzle
    format: str
    dtype: torch.dtype  # of the values before they were quantized, and of a layer's output

    @property
    def shape(self) -> torch.Size:
        shape = self.codes.shape
        return shape if self.block_scales is None else torch.Size([*shape[:-1], 2 * shape[-1]])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def check(self) -> None:
        """Raise unless the parts belong together, as they do when they leave a producer."""
        shape, grid = self.shape, GRIDS[self.format.removeprefix(ROTATED)]
        layout = output_layout(shape, math.prod(shape[:-1]), grid, self.dtype)
        for part, name in zip(self[:3], self._fields, strict=False):
            found = None if part is None else (part.shape, part.dtype, part.device)
            wanted = (*layout[name], self.device) if name in layout else None
            if found != wanted:
                raise ValueError(
                    f"the {name} of these {self.format} activations should be {wanted}, not {found}"
                )

    def tokens(self) -> Tokens:
        """As a contiguous matrix, with block scales in plain rows."""
        codes, scales, blocks = self[:3]
        if codes.ndim != 2:
            codes, scales = codes.reshape(-1, codes.shape[-1]), scales.reshape(-1)
        if blocks is not None:
            blocks = unswizzle(blocks, codes.shape[0], self.shape[-1] // nvfp4.BLOCK)
        return Tokens(codes.contiguous(), scales.contiguous(), blocks)

    def dequantize(self) -> Tensor:
        """The fp32 values that the codes stand for, with any rotation undone."""
        codes, scales, blocks = self.tokens()
        rows = values(codes) if blocks is None else nvfp4.decode(codes, blocks)
        rotation = grid_and_rotation(self.format, self.shape[-1])[1]
        return hadamard.rotate(rows * scales[:, None], rotation).view(self.shape)
