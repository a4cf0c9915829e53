"""One program a tile, with masked loads: any M and N, on Ampere and later."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.gemm.triton_parts import accumulator, finish, locate, typed


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int


def _config(m: int, n: int) -> Config:
    if m <= 16:
        return Config(16, 32, 256, 4, 4)
    if m <= 64 or m * n < 2**21:
        return Config(64, 64, 128, 4, 4)
    return Config(128, 128, 128, 4, 3)  # chosen on an H100


def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (m, k), n = a.shape, b.shape[0]
    config = _config(m, n)
    y = a.new_empty((m, n), dtype=dtype)
    _gemm[(ceil_div(m, config.block_m) * ceil_div(n, config.block_n),)](
        typed(a),
        a_scales,
        typed(b),
        b_scales,
        bias,
        y,
        m,
        n,
        k,
        ACCUMULATOR=accumulator(a),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k_bytes // a.element_size(),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return y


@triton.jit(do_not_specialize=["M"])
def _gemm(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ACCUMULATOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    top, left = locate(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rows = (top + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = (left + tl.arange(0, BLOCK_N)).to(tl.int64)
    depth = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows[:, None] * K + depth
    b_ptrs = b_ptr + columns[:, None] * K + depth
    sums = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for start in range(0, K, BLOCK_K):
        inside = depth < K - start
        a = tl.load(a_ptrs + start, mask=(rows < M)[:, None] & inside, other=0.0)
        b = tl.load(b_ptrs + start, mask=(columns < N)[:, None] & inside, other=0.0)
        sums = tl.dot(a, b.T, sums, out_dtype=ACCUMULATOR)
    a_scales = tl.load(a_scales_ptr + rows, mask=rows < M)
    y = finish(sums, a_scales, b_scales_ptr, bias_ptr, columns, N)
    tl.store(y_ptr + rows[:, None] * N + columns, y, mask=(rows < M)[:, None] & (columns < N))
