"""The product of two NVFP4 matrices, with row scales and bias applied on the way out."""

from typing import Any

from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.nvfp4_gemm import reference
from narrowlab.runtime.device import AMPERE, BLACKWELL, lacks

__all__ = ["nvfp4_gemm"]


def _why_not_native(
    a: Tensor, a_scales: Tensor, a_block_scales: Tensor, b: Tensor, *_: Any
) -> str | None:
    if a.shape[1] % 16 or len(b) % 16:
        return "needs K a multiple of 32 and N of 16"
    return lacks(a.device, BLACKWELL)


def _why_not_decoded(a: Tensor, *_: Any) -> str | None:
    return lacks(a.device, AMPERE)


nvfp4_gemm = Op(
    "nvfp4",
    reference.nvfp4_gemm,
    Impl("scaled_mm", f"{__name__}.paths:native", _why_not_native),
    Impl("decoded", f"{__name__}.paths:decoded", _why_not_decoded, emulated=True),
    arithmetic=True,
)
