"""Launching `csrc/int8_gemv.cu`."""

import struct
from functools import cache, lru_cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.decode.cuda import RUN, Packing, packing_defines, packing_of
from narrowlab.ops.gemm.wgmma import epilogue_defines
from narrowlab.runtime.device import multiprocessors
from narrowlab.runtime.launch import Kernel, address

ARGUMENTS = struct.Struct("7P2I")
ROWS, DEPTH = 16, 4


def defines(m: int, k: int, n: int, packing: Packing, sms: int) -> dict[str, int | str]:
    """All but the epilogue's. K is split until every multiprocessor has enough warps."""
    warps = min(ceil_div(20 * sms, ceil_div(n, ROWS)), ceil_div(k, 4 * RUN * DEPTH), 16)
    return packing_defines(k, packing) | {"DEPTH": DEPTH, "WARPS": warps, "PANELS": ceil_div(m, 8)}


@cache
def _kernel(device: torch.device, *defines: tuple[str, int | str]) -> Kernel:
    named = dict(defines)
    return Kernel("int8_gemv", named, device, 32 * int(named["WARPS"]), overlaps=True)


class Launch:
    """All of a launch but the addresses."""

    def __init__(
        self,
        m: int,
        k: int,
        n: int,
        device: torch.device,
        dtype: torch.dtype,
        bias_dtype: torch.dtype | None,
        packing: Packing,
    ) -> None:
        chosen = defines(m, k, n, packing, multiprocessors(device)) | epilogue_defines(
            dtype, bias_dtype
        )
        self.kernel, self.blocks, self.sizes = (
            _kernel(device, *chosen.items()),
            ceil_div(n, ROWS),
            (m, n),
        )

    def __call__(self, *pointers: int) -> None:
        """Those of a, the codes, the ratios, both scales, the bias and y."""
        self.kernel.launch(self.blocks, 1, ARGUMENTS.pack(*pointers, *self.sizes))


_launch = lru_cache(maxsize=1024)(Launch)


def packed_gemm(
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
    y, bias_dtype = (
        torch.empty(m, n, dtype=dtype, device=device),
        None if bias is None else bias.dtype,
    )
    launch = _launch(m, k, n, device, dtype, bias_dtype, packing_of(codes, ratios, bits))
    launch(*map(address, (a, codes, ratios, a_scales, b_scales, bias, y)))
    return y
