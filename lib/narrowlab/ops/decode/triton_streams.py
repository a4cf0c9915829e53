"""Memory-bound decoders. Each program turns one stretch of stored bytes into values."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.gemm.triton_parts import typed

VALUES_PER_PROGRAM = 4096


def unpack_ints(packed: Tensor, ratios: Tensor | None, bits: int) -> Tensor:
    """Rows end on whole octets of codes, so the matrix is decoded as one stream."""
    codes = packed.new_empty((packed.shape[0], packed.shape[1] * 8 // bits), dtype=torch.int8)
    word_bytes = math.gcd(bits, 4)
    _unpack_ints[(ceil_div(codes.numel(), VALUES_PER_PROGRAM),)](
        packed.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[word_bytes]),
        ratios,
        codes,
        codes.numel() // 8,
        BITS=bits,
        WORD_BYTES=word_bytes,
        GROUP=0 if ratios is None else codes.shape[1] // ratios.shape[1],
        OCTETS=VALUES_PER_PROGRAM // 8,
        enable_fp_fusion=False,  # the format rounds code × ratio to fp32 before the grid
    )
    return codes


def unpack_trits(packed: Tensor, ratios: Tensor, k: int) -> Tensor:
    codes = packed.new_empty((packed.shape[0], k), dtype=torch.int8)
    _unpack_trits[(packed.shape[0], ceil_div(k, 1024))](
        packed, ratios, codes, K=k, GROUP=k // ratios.shape[1], OCTETS=1024 // 8
    )
    return codes


def unpack_nvfp4(packed: Tensor, block_scales: Tensor) -> Tensor:
    values = packed.new_empty((packed.shape[0], packed.shape[1] * 2), dtype=torch.bfloat16)
    _unpack_nvfp4[(ceil_div(values.numel(), VALUES_PER_PROGRAM),)](
        packed, typed(block_scales), values, block_scales.numel(), BLOCKS=VALUES_PER_PROGRAM // 16
    )
    return values


def scale_rows(operand: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    (n, k), values = operand.shape, torch.empty_like(operand, dtype=dtype)
    _scale_rows[(ceil_div(n, 8), ceil_div(k, 512))](
        typed(operand), scales, values, n, k, ROWS=8, COLUMNS=512
    )
    return values


@triton.jit
def _fold(codes: tl.tensor, ratios: tl.tensor) -> tl.tensor:
    stretched = tl.clamp(codes * ratios, -127.0, 127.0)
    # Adding 1.5·2²³ rounds to even and leaves the integer in the low bits.
    return (stretched + 12582912.0).to(tl.int32, bitcast=True)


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
        codes = _fold(exact, tl.load(ratios_ptr + octet // (GROUP // 8), mask=live))
    tl.store(codes_ptr + octet * 8 + lanes, codes.to(tl.int8), mask=live)


@triton.jit
def _unpack_trits(
    packed_ptr: tl.tensor,
    ratios_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = ((tl.program_id(1) * OCTETS + tl.arange(0, OCTETS)) * 8)[:, None]
    row_bytes: tl.constexpr = (K + 4) // 5
    # Eight digits lie within three bytes. Respell those at two bits a digit, and shift.
    digits = tl.zeros((OCTETS, 1), tl.int32)
    for index in tl.static_range(3):
        at = start // 5 + index
        byte = tl.load(packed_ptr + row * row_bytes + at, mask=at < row_bytes).to(tl.int32)
        spelled = byte
        for place in tl.static_range(1, 5):
            spelled += (byte * (65536 // 3**place + 1) >> 16) << (2 * place - 2)
        digits |= spelled << (10 * index)
    lanes = tl.arange(0, 8)
    codes = ((digits >> (2 * (start % 5 + lanes))) & 3) - 1
    ratios = tl.load(ratios_ptr + row * (K // GROUP) + start // GROUP, mask=start < K)
    codes *= _fold(1.0, ratios)
    tl.store(codes_ptr + row * K + start + lanes, codes.to(tl.int8), mask=start < K)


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
    scales = tl.load(block_scales_ptr + half // 2, mask=live).to(tl.float32) * 16384.0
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
    operand = tl.load(operand_ptr + rows * K + columns, mask=live).to(tl.float32)
    scales = tl.load(scales_ptr + rows, mask=rows < N)
    tl.store(values_ptr + rows * K + columns, operand * scales, mask=live)
