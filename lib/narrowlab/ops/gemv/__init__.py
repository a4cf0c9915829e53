"""`scaled_gemm` for a few int8 tokens, straight from packed integer weights."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.gemv import reference
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["MOST_TOKENS", "packed_gemv"]

MOST_TOKENS = 16


def _why_not_cuda(a: Tensor, a_scales: Tensor, codes: Tensor, *rest: Any) -> str | None:
    *_, bias, dtype = rest
    if dtype == torch.float64 or (bias is not None and bias.dtype == torch.float64):
        return "does not take float64"
    if a.shape[0] > MOST_TOKENS or a.shape[1] % 32:
        return f"needs at most {MOST_TOKENS} tokens, and K divisible by 32"
    if a.data_ptr() % 16 or codes.data_ptr() % 16:
        return "needs codes aligned to 16 bytes"
    return why_no_kernels(a.device)


packed_gemv = Op(
    "gemv",
    reference.packed_gemv,
    Impl("cuda", f"{__name__}.cuda:packed_gemv", _why_not_cuda),
    arithmetic=True,
)
