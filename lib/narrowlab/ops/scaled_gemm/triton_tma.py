"""Persistent programs feeding Hopper's wgmma from TMA loads, which also handle ragged edges.

Both operands are K-major, as 8-bit wgmma requires. The output leaves in column strips, so that its
staging buffer is small and shared memory can go to the pipeline instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import operands
from narrowlab.ops.scaled_gemm.triton_parts import finish, locate
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import TensorMap
from narrowlab.runtime.triton import launch

BLOCK_M, BLOCK_K_BYTES, STAGES = 128, 128, 3
# By an operand's bytes: a tile's columns, its warps, its strips, and the programs a multiprocessor.
# Chosen on an H100. Triton waits for each int8 wgmma before it issues the next, so two small
# programs share a multiprocessor, and one's waits and epilogue hide behind the other's arithmetic.
TUNING = {1: (128, 4, 2, 2), 2: (256, 8, 1, 1)}


def scaled_gemm(
    plan: PlanBuilder, y: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> None:
    (m, n), sms = y.shape, plan.target.multiprocessors
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(dtype.itemsize == 2, "needs a 16-bit output")
    require(a.k % 16 == 0 and n % 8 == 0, "needs rows aligned to 16 bytes")
    require(m > 64 and m * n >= 128 * 128 * sms, "needs enough large tiles to fill the GPU")
    a, b = operands(plan, a, b)
    columns, warps, strips, resident = TUNING[a.codes.itemsize]
    depth = BLOCK_K_BYTES // a.codes.itemsize
    values = TensorMap(a.codes, BLOCK_M, depth), a.scales, TensorMap(b.codes, columns, depth)
    rest = b.scales, bias, TensorMap(y, BLOCK_M, columns // strips), m, n, a.k
    tile = {"BLOCK_M": BLOCK_M, "BLOCK_N": columns, "BLOCK_K": depth, "STRIPS": strips}
    tile |= {"num_warps": warps, "num_stages": STAGES}
    grid = min(ceil_div(m, BLOCK_M) * ceil_div(n, columns), resident * sms), 1
    launch(plan, _gemm, grid, values + rest, tile, fp8=True)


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    ACCUMULATOR: tl.constexpr = tl.int32 if a_desc.dtype.is_int() else tl.float32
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
