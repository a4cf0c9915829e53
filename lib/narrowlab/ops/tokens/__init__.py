"""Rotate activations and quantize them, with one scale a token."""

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.tokens import reference
from narrowlab.ops.tokens.reference import Grid, Tokens
from narrowlab.runtime.device import ADA, AMPERE, lacks

__all__ = ["Grid", "Tokens", "quantize_tokens"]

MAX_ROW_BYTES = 2**16  # a whole row has to fit one block's registers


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
    Impl("triton", f"{__name__}.triton_fused:quantize_tokens", _why_not_triton),
)
