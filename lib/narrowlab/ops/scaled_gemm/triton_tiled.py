"""One program a tile, with masked loads: any M and N, on Ampere and later."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import operands
from narrowlab.ops.scaled_gemm.triton_parts import finish, locate
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.triton import launch


def _tile(m: int, n: int, least_rows: int) -> tuple[int, int, int, int]:
    """Its rows, its columns, its depth in bytes, and the stages. Chosen on an H100."""
    if m <= 16 and least_rows > 16 and n > 8192:  # narrower tiles would not all be resident
        return least_rows, 64, 128, 6
    if m <= 16:
        return least_rows, 32, 256, 4
    return (64, 64, 128, 4) if m <= 64 or m * n < 2**21 else (128, 128, 128, 3)


def scaled_gemm(
    plan: PlanBuilder, y: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> None:
    require(dtype in FLOATS, f"does not take {dtype}")
    (a, b), (m, n) = operands(plan, a, b), y.shape
    # Hopper's wgmma, which takes 64 rows, sums FP8 less exactly. All lengths should agree.
    is_wgmma = a.encoding == "e4m3" and plan.target.capability == HOPPER
    rows, columns, depth, stages = _tile(m, n, 64 if is_wgmma else 16)
    tile = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": depth // a.codes.itemsize}
    values = a.codes, a.scales, b.codes, b.scales, bias, y, m, n, a.k
    grid = ceil_div(m, rows) * ceil_div(n, columns), 1
    launch(plan, _gemm, grid, values, tile | {"num_stages": stages}, fp8=True)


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ACCUMULATOR: tl.constexpr = tl.int32 if a_ptr.dtype.element_ty.is_int() else tl.float32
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
