"""Rotate activations and quantize them, with one scale a token."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.tokens import reference
from narrowlab.ops.tokens.reference import Grid, Tokens
from narrowlab.runtime.device import ADA, AMPERE, lacks
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["Grid", "Tokens", "quantize_tokens", "why_not_cuda"]

MAX_ROW_BYTES = 2**16  # a whole row has to fit one block's registers


@cache
def why_not_cuda(
    k: int, dtype: torch.dtype, device: torch.device, grid: Grid | None, rotation: int
) -> str | None:
    """Why `csrc/producers.cu` cannot make this, if it cannot."""
    if dtype.itemsize != 2:
        return "needs bf16 or fp16 values"
    if rotation == 4:
        return "needs the rotation to be a multiple of 16"
    if 2 * k > MAX_ROW_BYTES:
        return f"needs rows of at most {MAX_ROW_BYTES // 2} values"
    return why_no_kernels(device, ADA if grid in ("e4m3", "nvfp4") else AMPERE)


def _why_not_cuda(x: Tensor, grid: Grid, rotation: int) -> str | None:
    return why_not_cuda(x.shape[1], x.dtype, x.device, grid, rotation)


def _why_not_triton(x: Tensor, grid: Grid, rotation: int) -> str | None:
    if x.dtype == torch.float64:
        return "does not take float64"
    if x.shape[1] % 16 or rotation == 4:
        return "needs K and the rotation to be multiples of 16"
    if x.shape[1] * x.element_size() > MAX_ROW_BYTES:
        return f"needs K of at most {MAX_ROW_BYTES // x.element_size()}"
    return lacks(x.device, AMPERE if grid in ("int8", "int4") else ADA)


quantize_tokens = Op(
    "quantize",
    reference.quantize_tokens,
    Impl("cuda", "narrowlab.ops.producers.cuda:quantize_tokens", _why_not_cuda),
    Impl("triton", f"{__name__}.triton_fused:quantize_tokens", _why_not_triton),
)
