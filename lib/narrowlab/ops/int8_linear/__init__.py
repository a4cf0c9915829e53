"""A whole int8 layer: rotate and quantize x, unpack the weight if it is packed, and multiply."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.int8_linear import reference
from narrowlab.ops.packed_gemm import most_tokens
from narrowlab.ops.tokens import Grid, why_not_cuda
from narrowlab.runtime.device import AMPERE, HOPPER, capability, lacks

__all__ = ["int8_linear"]


def _why_not(
    limits: Callable[..., str | None],
    x: Tensor,
    grid: Grid,
    rotation: int,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    scales: Tensor,
    bias: Tensor | None,
) -> str | None:
    if codes.data_ptr() % 16 or (bias is not None and bias.dtype == torch.float64):
        return "needs codes aligned to 16 bytes, and no float64 bias"
    return limits(x.shape, x.dtype, x.device, grid, rotation, codes.dtype)


@lru_cache(maxsize=1024)
def _shape_limits(
    is_gemv: bool,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    grid: Grid,
    rotation: int,
    code_dtype: torch.dtype,
) -> str | None:
    if shape[1] % 32:
        return "needs K divisible by 32"
    if is_gemv and shape[0] > most_tokens(code_dtype):
        return f"takes at most {most_tokens(code_dtype)} tokens"
    if not is_gemv and capability(device) != HOPPER:
        return "needs a Hopper GPU"
    return why_not_cuda(shape[1], dtype, device, grid, rotation)


def _why_not_steps(x: Tensor, *_: Any) -> str | None:
    return lacks(x.device, AMPERE)


int8_linear = Op(
    "int8_linear",
    reference.int8_linear,
    Impl("gemv", f"{__name__}.cuda:with_gemv", partial(_why_not, partial(_shape_limits, True))),
    Impl("wgmma", f"{__name__}.cuda:with_wgmma", partial(_why_not, partial(_shape_limits, False))),
    Impl("steps", f"{__name__}.steps:int8_linear", _why_not_steps),
    arithmetic=True,
)
