"""A layer's two or three launches, planned together and sharing one scratch buffer.

That spares the host allocations and dispatches, and lets the unpacking run beside the quantizer.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from narrowlab.ops.decode import cuda as decode
from narrowlab.ops.gemm import wgmma
from narrowlab.ops.packed_gemm import gemv
from narrowlab.ops.producers.cuda import tokens_launch
from narrowlab.ops.tokens import Grid
from narrowlab.runtime.launch import address, aligned

LINE = 1024  # each part of the scratch buffer starts on a multiple of this


@lru_cache(maxsize=1024)
def _plan(
    is_gemv: bool,
    shape: torch.Size,
    n: int,
    dtype: torch.dtype,
    device: torch.device,
    grid: Grid,
    rotation: int,
    packing: decode.Packing,
    bias_dtype: torch.dtype | None,
) -> Callable[..., Tensor]:
    (m, k), quantize = shape, tokens_launch(shape, dtype, device, grid, rotation)
    problem, is_packed = (m, k, n, device, dtype, bias_dtype), not packing[1]
    multiply: Callable[..., None] = (
        gemv.Launch(*problem, packing) if is_gemv else wgmma.Launch(*problem)
    )
    unpack = decode.Launch(n, k, device, packing, True) if is_packed and not is_gemv else None
    scales_at = m * k + -m * k % LINE
    weight_at = scales_at + 4 * m + -4 * m % LINE
    scratch_bytes = weight_at + (n * k if unpack else 0)

    def run(x: int, codes: int, ratios: int, scales: int, bias: int) -> Tensor:
        scratch = torch.empty(scratch_bytes, dtype=torch.int8, device=device)
        y, a = torch.empty(m, n, dtype=dtype, device=device), scratch.data_ptr()
        quantize((x, a, a + scales_at))
        weight = (codes, ratios) if is_gemv else (a + weight_at if unpack else codes,)
        if unpack:
            unpack(codes, ratios, *weight)
        multiply(a, *weight, a + scales_at, scales, bias, y.data_ptr())
        return y

    return run


def _int8_linear(
    is_gemv: bool,
    x: Tensor,
    grid: Grid,
    rotation: int,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    scales: Tensor,
    bias: Tensor | None,
) -> Tensor:
    x, packing = aligned(x), decode.packing_of(codes, ratios, bits)
    bias_dtype = None if bias is None else bias.dtype
    run = _plan(
        is_gemv, x.shape, codes.shape[0], x.dtype, x.device, grid, rotation, packing, bias_dtype
    )
    return run(x.data_ptr(), codes.data_ptr(), address(ratios), scales.data_ptr(), address(bias))


with_gemv, with_wgmma = partial(_int8_linear, True), partial(_int8_linear, False)
