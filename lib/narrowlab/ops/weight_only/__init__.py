"""16-bit activations times 4- or 8-bit weights, with bias and activation in the epilogue."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.codebook import cpu as native
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.weight_only import reference
from narrowlab.ops.weight_only.reference import PackedWeight
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["PackedWeight", "dequantize", "linear", "quantize"]

MOST_TOKENS = 2**16 - 1  # a grid has no more rows
# Chosen on an H200. Beyond this many tokens, decoding once and calling cuBLAS is faster.
FEW_TOKENS = 64


def _why_not_decode(
    codes: Tensor, scales: Tensor, blocks: Tensor | None, dtype: torch.dtype
) -> str | None:
    if dtype == torch.float64:
        return "does not take float64"
    if codes.data_ptr() % 16 or (blocks is not None and blocks.data_ptr() % 2):
        return "needs codes aligned to 16 bytes"
    return why_no_kernels(codes.device)


def _why_not_decoded(x: Tensor, weight: PackedWeight, *_: Any) -> str | None:
    return _why_not_decode(*weight, x.dtype)


def _why_not_fused(x: Tensor, weight: PackedWeight, *_: Any) -> str | None:
    if x.element_size() != 2:
        return "needs bf16 or fp16 inputs"
    if weight.codes.shape[1] % 16:
        return "needs K divisible by 32"
    if x.shape[0] > MOST_TOKENS:
        return f"takes at most {MOST_TOKENS} tokens"
    return _why_not_decode(*weight, x.dtype)


_KERNELS = f"{__name__}.cuda"

quantize = Op("quantize", reference.quantize)
dequantize = Op(
    "dequantize", reference.dequantize, Impl("cuda", f"{_KERNELS}:dequantize", _why_not_decode)
)
linear = Op(
    "linear",
    reference.linear,
    Impl("mma", f"{_KERNELS}:mma", _why_not_fused, is_slow=lambda x, *_: x.shape[0] > FEW_TOKENS),
    Impl("decoded", f"{_KERNELS}:decoded", _why_not_decoded),
    Impl("simt", f"{_KERNELS}:simt", _why_not_fused),
    *native.impls(f"{__name__}.cpu:linear"),
)
