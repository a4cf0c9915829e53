"""Persistent programs feeding Hopper's wgmma from TMA loads, which also handle ragged edges.

Both operands are K-major, as 8-bit wgmma requires. The output leaves in column strips, so that its
staging buffer is small and shared memory can go to the pipeline instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.gemm.triton_parts import accumulator, finish, locate, typed
from narrowlab.runtime.device import multiprocessors


class Config(NamedTuple):
    block_n: int
    warps: int
    strips: int
    programs_per_sm: int


BLOCK_M, BLOCK_K_BYTES, STAGES = 128, 128, 3

# Chosen on an H100. Triton waits for each int8 wgmma before it issues the next, so two small
# programs share a multiprocessor, and one's waits and epilogue hide behind the other's arithmetic.
EIGHT_BIT = Config(block_n=128, warps=4, strips=2, programs_per_sm=2)
SIXTEEN_BIT = Config(block_n=256, warps=8, strips=1, programs_per_sm=1)


def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (m, k), n = a.shape, b.shape[0]
    config = EIGHT_BIT if a.element_size() == 1 else SIXTEEN_BIT
    block_k = BLOCK_K_BYTES // a.element_size()
    y = a.new_empty((m, n), dtype=dtype)
    tiles = ceil_div(m, BLOCK_M) * ceil_div(n, config.block_n)
    _gemm[(min(tiles, config.programs_per_sm * multiprocessors(a.device)),)](
        TensorDescriptor.from_tensor(typed(a), [BLOCK_M, block_k]),
        a_scales,
        TensorDescriptor.from_tensor(typed(b), [config.block_n, block_k]),
        b_scales,
        bias,
        TensorDescriptor.from_tensor(y, [BLOCK_M, config.block_n // config.strips]),
        m,
        n,
        k,
        ACCUMULATOR=accumulator(a),
        BLOCK_M=BLOCK_M,
        BLOCK_N=config.block_n,
        BLOCK_K=block_k,
        STRIPS=config.strips,
        num_warps=config.warps,
        num_stages=STAGES,
    )
    return y


@triton.jit(do_not_specialize=["M"])
def _gemm(
    a_desc: tl.tensor_descriptor,
    a_scales_ptr: tl.tensor,
    b_desc: tl.tensor_descriptor,
    b_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_desc: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ACCUMULATOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = locate(tile, M, N, BLOCK_M, BLOCK_N)
        sums = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
        for step in range(tl.cdiv(K, BLOCK_K)):
            a = a_desc.load([top, step * BLOCK_K])
            b = b_desc.load([left, step * BLOCK_K])
            sums = tl.dot(a, b.T, sums, out_dtype=ACCUMULATOR)
        rows = top + tl.arange(0, BLOCK_M)
        a_scales = tl.load(a_scales_ptr + rows, mask=rows < M)
        strips = (sums,)
        if STRIPS == 2:
            strips = sums.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        for strip in tl.static_range(STRIPS):
            start = left + strip * (BLOCK_N // STRIPS)
            columns = start + tl.arange(0, BLOCK_N // STRIPS)
            y = finish(strips[strip], a_scales, b_scales_ptr, bias_ptr, columns, N)
            y_desc.store([top, start], y.to(y_desc.dtype))
