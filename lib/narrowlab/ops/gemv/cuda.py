"""Launching `csrc/int8_gemv.cu`."""

import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.decode.cuda import RUN, packing_defines
from narrowlab.ops.gemm.wgmma import epilogue_defines
from narrowlab.runtime.device import multiprocessors
from narrowlab.runtime.launch import Kernel, address

ARGUMENTS = struct.Struct("7P2I")
ROWS = 16  # of a block


def tuning(n: int, k: int, sms: int) -> dict[str, int]:
    """Chosen on an H100: K is split until every multiprocessor has enough warps."""
    depth = 4
    warps = min(ceil_div(20 * sms, ceil_div(n, ROWS)), ceil_div(k, 4 * RUN * depth), 16)
    return {"DEPTH": depth, "WARPS": warps}


def defines(
    n: int, k: int, sms: int, panels: int, packing: tuple[Any, ...], types: tuple[Any, ...]
) -> dict[str, int | str]:
    return {
        **packing_defines(k, *packing),
        **epilogue_defines(*types),
        **tuning(n, k, sms),
        "PANELS": panels,
    }


@cache
def _kernel(device: torch.device, n: int, k: int, *rest: Any) -> Kernel:
    chosen = defines(n, k, multiprocessors(device), *rest)
    return Kernel("int8_gemv", chosen, device, 32 * int(chosen["WARPS"]), overlaps=True)


def packed_gemv(
    a: Tensor,
    a_scales: Tensor,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (m, k), n, device = a.shape, codes.shape[0], a.device
    packing = bits, codes.dtype == torch.int8, 0 if ratios is None else ratios.shape[1]
    types = dtype, None if bias is None else bias.dtype
    y = torch.empty(m, n, dtype=dtype, device=device)
    pointers = map(address, (codes, ratios, a, a_scales, b_scales, bias, y))
    kernel = _kernel(device, n, k, ceil_div(m, 8), packing, types)
    kernel.launch(ceil_div(n, ROWS), 1, ARGUMENTS.pack(*pointers, m, n))
    return y
