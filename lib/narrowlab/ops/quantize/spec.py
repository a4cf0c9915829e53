"""What a producer is asked to compute, once its arguments have been checked."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import nvfp4, swizzle
from narrowlab.numerics.minifloat import E4M3_MAX
from narrowlab.ops.matrix import Matrix

ActivationType = Literal["int8", "int4", "e4m3", "nvfp4"]
LIMITS = {"int8": 127, "int4": 7, "e4m3": E4M3_MAX, "nvfp4": nvfp4.LIMIT}
SMALLEST_GIVEN_SCALE = 1e-12
MOST_ROW_BYTES = 2**16  # for a kernel, since a whole row has to fit one block's registers


class Spec(NamedTuple):
    source: str  # plain, layer, rms, gelu or swiglu
    eps: float
    type: ActivationType | None  # None leaves the values unquantized
    rotation: int
    row_scale: float | None  # None finds each row's own; `Operands.given_scale` overrides a number
    dtype: torch.dtype  # to which the values are rounded


class Operands(NamedTuple):
    """The inputs beside (M, D) x.

    A scale or shift has G rows, each serving M/G consecutive rows of x. It is multiplied by its
    one-element factor, or added to its (D,) table. The columns of `passed` come before those of
    an activation, as they are.
    """

    up: Tensor | None = None
    gains: Tensor | None = None
    given_scale: Tensor | None = None
    weight: Tensor | None = None
    scale: Tensor | None = None
    scale_table: Tensor | None = None
    scale_factor: Tensor | None = None
    shift: Tensor | None = None
    shift_table: Tensor | None = None
    shift_factor: Tensor | None = None
    passed: Tensor | None = None


def produced_shape(x: Tensor, passed: Tensor | None) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] + (0 if passed is None else passed.shape[-1]))


def output_layout(
    shape: tuple[int, ...], type: ActivationType | None, dtype: torch.dtype, swizzled: bool = True
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each output, for x of `shape`."""
    if type is None:
        return {"values": (shape, dtype)}
    leading, d = shape[:-1], shape[-1]
    scales = leading, torch.float32
    if type != "nvfp4":
        return {"codes": (shape, torch.uint8 if type == "e4m3" else torch.int8), "scales": scales}
    blocks = math.prod(leading), d // nvfp4.BLOCK
    return {
        "codes": ((*leading, d // 2), torch.uint8),
        "scales": scales,
        "block_scales": (swizzle.padded_shape(*blocks) if swizzled else blocks, torch.uint8),
    }


def as_matrix(
    type: ActivationType, k: int, codes: Tensor, scales: Tensor, blocks: Tensor | None = None
) -> Matrix:
    return Matrix("int8" if type == "int4" else type, k, codes, scales, blocks)
