"""Memory-bound decoders. Each program turns one stretch of stored bytes into values."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.triton_e4m3 import decode_e4m3
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA
from narrowlab.runtime.triton import launch

VALUES_PER_PROGRAM = 4096
WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def unpack(plan: PlanBuilder, codes: Tensor, b: Matrix) -> None:
    """Rows end on whole octets of codes, so the matrix is decoded as one stream."""
    require(b.encoding == "packed", "does not take ternary codes")
    word_bytes, group = math.gcd(b.bits, 4), 0 if b.ratios is None else b.k // b.ratios.shape[1]
    values = plan.dense(b.codes).view(WORDS[word_bytes]), b.ratios, codes, codes.numel() // 8
    layout = {"BITS": b.bits, "WORD_BYTES": word_bytes, "GROUP": group}
    layout |= {"OCTETS": VALUES_PER_PROGRAM // 8}
    grid = ceil_div(codes.numel(), VALUES_PER_PROGRAM), 1
    # The format rounds code × ratio to fp32 before the grid.
    launch(plan, _unpack_ints, grid, values, layout | {"enable_fp_fusion": False})


def widen(plan: PlanBuilder, values: Tensor, b: Matrix) -> None:
    if b.block_scales is None:
        return _plan_rows(plan, values, b, None)
    given = b.codes, _e4m3(plan, b.block_scales), values, b.block_scales.numel()
    grid = ceil_div(values.numel(), VALUES_PER_PROGRAM), 1
    launch(plan, _unpack_nvfp4, grid, given, {"BLOCKS": VALUES_PER_PROGRAM // 16})


def dequantize(plan: PlanBuilder, values: Tensor, b: Matrix, dtype: torch.dtype) -> None:
    if b.block_scales is not None:
        widen(plan, wide := plan.empty(values.shape, torch.bfloat16), b)
        b = Matrix("bf16", b.k, wide, b.scales)
    _plan_rows(plan, values, b, b.scales)


def _plan_rows(plan: PlanBuilder, values: Tensor, b: Matrix, scales: Tensor | None) -> None:
    codes = _e4m3(plan, b.codes) if b.encoding == "e4m3" else b.codes
    codes = codes.view(torch.float8_e5m2) if b.encoding == "e5m2" else codes
    grid = ceil_div(b.rows, 8), ceil_div(b.k, 512)
    launch(
        plan, _scale_rows, grid, (codes, scales, values, b.rows, b.k), {"ROWS": 8, "COLUMNS": 512}
    )


def _e4m3(plan: PlanBuilder, codes: Tensor) -> Tensor:
    """Left as bytes where the GPU has no such type."""
    return codes if plan.target.lacks(ADA) else codes.view(torch.float8_e4m3fn)


@triton.jit
def _floats(codes: tl.tensor) -> tl.tensor:
    if codes.dtype == tl.uint8:
        codes = decode_e4m3(codes)
    return codes.to(tl.float32)


@triton.jit
def _unpack_ints(
    words_ptr: tl.tensor,
    ratios_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    WORD_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    octet = (tl.program_id(0).to(tl.int64) * OCTETS + tl.arange(0, OCTETS))[:, None]
    live = octet < count
    stream = tl.zeros((OCTETS, 1), tl.uint64 if BITS > 4 else tl.uint32)
    for index in tl.static_range(BITS // WORD_BYTES):
        word = tl.load(words_ptr + octet * (BITS // WORD_BYTES) + index, mask=live)
        stream |= word.to(stream.dtype) << (8 * WORD_BYTES * index)
    lanes = tl.arange(0, 8)
    stored = (stream >> (lanes * BITS).to(stream.dtype)).to(tl.int32) & (2**BITS - 1)
    offset: tl.constexpr = 2 ** (BITS - 1) - 1
    if ratios_ptr is None:
        codes = stored - offset
    else:
        # Planting the bits in 2²³'s fraction is cheaper than an integer-to-float conversion.
        exact = (stored | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + offset)
        ratios = tl.load(ratios_ptr + octet // (GROUP // 8), mask=live)
        # Adding 1.5·2²³ rounds to even and leaves the integer in the low bits.
        codes = (tl.clamp(exact * ratios, -127.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(codes_ptr + octet * 8 + lanes, codes.to(tl.int8), mask=live)


@triton.jit
def _unpack_nvfp4(
    packed_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    # Half a block a thread: its eight values make one 16-byte store.
    half = (tl.program_id(0).to(tl.int64) * (2 * BLOCKS) + tl.arange(0, 2 * BLOCKS))[:, None]
    live = half < 2 * count
    pairs = tl.load(packed_ptr + half * 4 + tl.arange(0, 4), mask=live).to(tl.int16)
    nibbles = tl.interleave(pairs & 15, pairs >> 4)
    # Inside an fp16, the fields of E2M1 give its value over 2¹⁴.
    tiny = (((nibbles & 7) << 9) | ((nibbles >> 3) << 15)).to(tl.float16, bitcast=True)
    scales = _floats(tl.load(block_scales_ptr + half // 2, mask=live)) * 16384.0
    tl.store(values_ptr + half * 8 + tl.arange(0, 8), tiny.to(tl.float32) * scales, mask=live)


@triton.jit
def _scale_rows(
    operand_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = (rows < N) & (columns < K)
    values = _floats(tl.load(operand_ptr + rows * K + columns, mask=live))
    if scales_ptr is not None:
        values *= tl.load(scales_ptr + rows, mask=rows < N)
    tl.store(values_ptr + rows * K + columns, values, mask=live)
