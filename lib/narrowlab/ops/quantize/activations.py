"""Quantized activations, and the names of their formats."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import hadamard, nvfp4
from narrowlab.numerics.swizzle import unswizzle
from narrowlab.ops.arguments import expect
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.spec import ActivationType, as_matrix, output_layout
from narrowlab.runtime.builder import PlanBuilder

TYPES: dict[str, ActivationType] = {"fp8": "e4m3", "int8": "int8", "int4": "int4", "nvfp4": "nvfp4"}
# Each with its type, and whether it is rotated.
FORMATS = {
    "rotated_" * on + name: (type, on) for on in (False, True) for name, type in TYPES.items()
}


def rotation_of(format: str, d: int) -> int:
    return hadamard.block_size(d) if FORMATS[format][1] else 1


def format_name(type: ActivationType | None, rotation: int, d: int) -> str | None:
    named = (one for one in FORMATS if (FORMATS[one][0], rotation_of(one, d)) == (type, rotation))
    return next(named, None)


class Tokens(NamedTuple):
    """`Activations` as a contiguous matrix, with any block scales in plain rows."""

    codes: Tensor
    scales: Tensor
    block_scales: Tensor | None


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
        layout = output_layout(self.shape, FORMATS[self.format][0], self.dtype)
        if (self.block_scales is None) == ("block_scales" in layout):
            raise ValueError(f"block_scales are for NVFP4 and only for it; these are {self.format}")
        for name, slot in layout.items():
            expect(f"the {name} of these {self.format} activations", getattr(self, name), *slot)

    def tokens(self) -> Tokens:
        m, blocks = math.prod(self.shape[:-1]), self.block_scales
        if blocks is not None:
            blocks = unswizzle(blocks, m, self.shape[-1] // nvfp4.BLOCK)
        codes, scales = self.codes.reshape(m, self.codes.shape[-1]), self.scales.reshape(m)
        return Tokens(codes.contiguous(), scales.contiguous(), blocks)

    def dequantize(self) -> Tensor:
        """The fp32 values that the codes stand for, with any rotation undone."""
        rows = as_matrix(FORMATS[self.format][0], self.shape[-1], *self.tokens())
        values = rows.values() * rows.scales[:, None]
        return hadamard.rotate(values, rotation_of(self.format, rows.k)).view(self.shape)


def plan_matrix(plan: PlanBuilder, x: Activations) -> Matrix:
    codes, blocks, d = plan.rows(x.codes), x.block_scales, x.shape[-1]
    if blocks is not None:
        shape = codes.shape[0], d // nvfp4.BLOCK
        blocks = plan.call(unswizzle, blocks, *shape, into=plan.empty(shape, torch.uint8))
    return as_matrix(FORMATS[x.format][0], d, codes, plan.reshape(x.scales, codes.shape[0]), blocks)
