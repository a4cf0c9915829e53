"""From stored codes to a GEMM operand, and from an operand to real values."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.decode import reference
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.runtime.device import ADA, AMPERE, lacks
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["scale_rows", "unpack_ints", "unpack_nvfp4", "unpack_trits"]


def _why_not_ints(packed: Tensor, *_: Any) -> str | None:
    if packed.data_ptr() % 4:
        return "needs codes aligned to 4 bytes"
    return lacks(packed.device, AMPERE)


def _why_not_cuda_ints(packed: Tensor, ratios: Tensor | None, bits: int) -> str | None:
    if packed.shape[1] % (4 * bits if bits % 2 else 2 * bits):
        return "needs K divisible by 16, and by 32 for an odd width"
    return _why_not_cuda_trits(packed)


def _why_not_cuda_trits(packed: Tensor, *_: Any) -> str | None:
    if packed.data_ptr() % 16:
        return "needs codes aligned to 16 bytes"
    return why_no_kernels(packed.device)


def _why_not_nvfp4(packed: Tensor, block_scales: Tensor) -> str | None:
    return lacks(packed.device, ADA)


def _why_not_rows(operand: Tensor, scales: Tensor, dtype: torch.dtype) -> str | None:
    return lacks(operand.device, ADA if operand.dtype == torch.uint8 else AMPERE)


_KERNELS = f"{__name__}.triton_streams"

unpack_ints = Op(
    "unpack",
    reference.unpack_ints,
    Impl("cuda", f"{__name__}.cuda:unpack_ints", _why_not_cuda_ints),
    Impl("triton", f"{_KERNELS}:unpack_ints", _why_not_ints),
)
unpack_trits = Op(
    "unpack",
    reference.unpack_trits,
    Impl("cuda", f"{__name__}.cuda:unpack_trits", _why_not_cuda_trits),
    Impl("triton", f"{_KERNELS}:unpack_trits", _why_not_ints),
)
unpack_nvfp4 = Op(
    "unpack", reference.unpack_nvfp4, Impl("triton", f"{_KERNELS}:unpack_nvfp4", _why_not_nvfp4)
)
scale_rows = Op(
    "scale", reference.scale_rows, Impl("triton", f"{_KERNELS}:scale_rows", _why_not_rows)
)
