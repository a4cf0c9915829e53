"""Products with a weight that is stored as packed indices into a table of centroids."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.codebook import cpu, reference, tiling
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.runtime.device import HOPPER, capability, multiprocessors
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["CodebookWeight", "decode", "linear", "linear_int8", "pack", "unpack"]

MOST_TOKENS = 2**16 - 1  # a grid has no more rows
# The tokens that each kernel is best for, on an H100. Beyond them, it pays to decode only once.
FEW_FOR_MMA, FEW_FOR_SIMT = 64, 8


def _why_not_decoded(x: Tensor, *_: Any) -> str | None:
    return "does not take float64" if x.dtype == torch.float64 else why_no_kernels(x.device)


def _why_not_simt(x: Tensor, *_: Any) -> str | None:
    if x.shape[0] > MOST_TOKENS:
        return f"takes at most {MOST_TOKENS} tokens"
    return _why_not_decoded(x)


def _why_not_mma(x: Tensor, *_: Any) -> str | None:
    if x.element_size() > 2:
        return "needs bf16 or fp16 inputs"
    return "needs K divisible by 32" if x.shape[1] % 32 else _why_not_simt(x)


def _why_not_wgmma(x: Tensor, weight: CodebookWeight, *_: Any) -> str | None:
    if capability(x.device) != HOPPER:
        return "needs a Hopper GPU"
    if weight.bits > 4 or weight.k % 128 or weight.n % 4:
        return "needs at most 4 bits, K divisible by 128, and N by 4"
    return _why_not_mma(x)


def _why_not_mma_int8(codes: Tensor, *rest: Any) -> str | None:
    return "does not take float64" if rest[-1] == torch.float64 else _why_not_mma(codes)


def _is_many(x: Tensor, *_: Any) -> bool:
    return x.shape[0] > FEW_FOR_MMA


def _is_few(x: Tensor, *_: Any) -> bool:
    return not _is_many(x)


def _wgmma_is_slow(x: Tensor, weight: CodebookWeight, *_: Any) -> bool:
    return not tiling.pays(x.shape[0], weight.n, multiprocessors(x.device))


_CUDA, _CPU = f"{__name__}.cuda", f"{__name__}.cpu"

pack = Op("pack", reference.pack)
unpack = Op("unpack", reference.unpack)
decode = Op(
    "decode",
    reference.decode,
    Impl("cuda", f"{_CUDA}:decode", _why_not_decoded),
    *cpu.impls(f"{_CPU}:decode"),
)
linear = Op(
    "matmul",
    reference.linear,
    Impl("wgmma", f"{_CUDA}:wgmma", _why_not_wgmma, is_slow=_wgmma_is_slow),
    Impl("mma", f"{_CUDA}:mma", _why_not_mma, is_slow=_is_many),
    Impl("simt", f"{_CUDA}:simt", _why_not_simt, is_slow=lambda x, *_: x.shape[0] > FEW_FOR_SIMT),
    Impl("decoded", f"{_CUDA}:decoded", _why_not_decoded),
    Impl("amx", f"{_CPU}:amx", cpu.why_not_amx, is_slow=_is_few, device="cpu"),
    *cpu.impls(f"{_CPU}:linear"),
)
linear_int8 = Op(
    "matmul",
    reference.linear_int8,
    Impl("mma_int8", f"{_CUDA}:mma_int8", _why_not_mma_int8, is_slow=_is_many),
    Impl("decoded_int8", f"{_CUDA}:decoded_int8", _why_not_decoded),
    *cpu.impls(f"{_CPU}:linear_int8", emulated=True),
    arithmetic=True,
)
