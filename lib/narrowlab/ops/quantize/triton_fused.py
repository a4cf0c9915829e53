"""Rotate, find each row's maximum and quantize, reading x once.

A program holds whole tokens in registers, as a tile with one rotation block a row. The 256-point
rotation is H4 ⊗ H64: each quarter of a block meets H64 on the tensor cores, where both operands
are exact, and the four fp32 results are then mixed element by element. Nothing is transposed,
and nothing is rounded before the end.
"""

import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics import hadamard
from narrowlab.numerics.scales import SMALLEST_SCALE
from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.spec import LIMITS, MOST_ROW_BYTES, ActivationType
from narrowlab.ops.triton_e4m3 import decode_e4m3, encode_e4m3
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.triton import launch

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)

# Chosen on an H100, where this fits two programs a multiprocessor with three loads in flight each.
TILE_BYTES, WARPS, STAGES, PROGRAMS_PER_SM = 2**15, 8, 3, 2


def quantize_tokens(
    plan: PlanBuilder, out: Matrix, x: Tensor, type: ActivationType, rotation: int
) -> None:
    (m, k), most = x.shape, MOST_ROW_BYTES // x.itemsize
    require(x.dtype in FLOATS, f"does not take {x.dtype}")
    require(k % 16 == 0 and rotation != 4, "needs K and the rotation to be multiples of 16")
    require(k <= most, f"needs K of at most {most}")
    block = rotation if rotation > 1 else hadamard.block_size(k)
    blocks, run = next_power_of_two(k // block), min(block, 64)
    row_bytes = blocks * block * x.itemsize
    # With no rotation there is little to overlap, and many short programs reach copy speed.
    tokens = max(1, (TILE_BYTES if rotation > 1 else TILE_BYTES // 4) // row_bytes)
    programs, stages = ceil_div(m, tokens), 1
    if rotation > 1 and row_bytes <= TILE_BYTES and plan.target.capability == HOPPER:
        programs, stages = min(programs, PROGRAMS_PER_SM * plan.target.multiprocessors), STAGES
    kind = {"K": k, "TYPE": type, "LIMIT": float(LIMITS[type]), "ROTATES": rotation > 1}
    tile = {"RUN": run, "PARTS": block // run, "BLOCKS": blocks, "TOKENS": tokens}
    tile |= {"STAGES": stages, "num_warps": max(4, WARPS * tokens * row_bytes // TILE_BYTES)}
    values = x, out.codes, out.scales, out.block_scales, m
    launch(plan, _quantize, (programs, 1), values, kind | tile)


@triton.jit(do_not_specialize=["M"])
def _quantize(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    TYPE: tl.constexpr,
    LIMIT: tl.constexpr,
    ROTATES: tl.constexpr,
    RUN: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = tl.arange(0, TOKENS * BLOCKS)[:, None]
    lanes = tl.arange(0, RUN)
    column = rows % BLOCKS * (PARTS * RUN)
    starts = rows // BLOCKS * K + column
    h = None
    if ROTATES:  # the sign changes with each base-4 digit at which row and column add up to 3
        digits = (lanes[:, None] ^ lanes) & (lanes[:, None] ^ lanes) >> 1
        sign = 1 - 2 * ((digits ^ digits >> 2 ^ digits >> 4) & 1)
        h = (sign * RUN**-0.5).to(x_ptr.dtype.element_ty)
    step = tl.num_programs(0) * TOKENS
    for first in tl.range(tl.program_id(0) * TOKENS, M, step, num_stages=STAGES):
        origin = tl.cast(first, tl.int64) * K
        live = (column < K) & (rows // BLOCKS < M - first)
        parts = _rotated(x_ptr + origin + (starts + lanes), live, h, RUN, PARTS)

        scales = _scales(parts, LIMIT, TOKENS)
        token = first + tl.arange(0, TOKENS)
        tl.store(scales_ptr + token, scales, mask=token < M)
        scale = tl.broadcast_to(scales[:, None], (TOKENS, BLOCKS)).reshape(TOKENS * BLOCKS)[:, None]

        for part in tl.static_range(PARTS):
            values = _divide(parts[part], scale)
            _store(values, codes_ptr, block_scales_ptr, origin, starts + part * RUN, live, TYPE)


@triton.jit
def _store(
    values: tl.tensor,
    codes_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    origin: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    TYPE: tl.constexpr,
) -> None:
    """Round scaled values to the grid. Each row of the tile belongs at element `origin + at`."""
    RUN: tl.constexpr = values.shape[1]
    if TYPE == "nvfp4":
        packed, block_scales = _encode_nvfp4(values, values.shape[0], RUN)
        pairs, blocks = at // 2 + tl.arange(0, RUN // 2), at // 16 + tl.arange(0, RUN // 16)
        tl.store(codes_ptr + origin // 2 + pairs, packed, mask=live)
        tl.store(block_scales_ptr + origin // 16 + blocks, block_scales, mask=live)
    else:
        if TYPE == "e4m3":
            codes = encode_e4m3(values)
        else:
            # Adding 1.5·2²³ rounds to even and leaves the integer in the low bits.
            codes = (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(codes_ptr + origin + (at + tl.arange(0, RUN)), codes, mask=live)


@triton.jit
def _rotated(
    pointers: tl.tensor, live: tl.tensor, h: tl.tensor, RUN: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """The parts of each block as fp32 tiles, rotated and rounded to the dtype of x."""
    parts = [tl.load(pointers + part * RUN, live, 0.0) for part in (0, 1, 2, 3)[:PARTS]]
    if h is not None:
        parts = [tl.dot(part, h, input_precision="tf32x3") for part in parts]
        if PARTS == 4:
            half_sum = ((parts[0] + parts[1]) + (parts[2] + parts[3])) * 0.5
            parts = [half_sum - parts[mirror] for mirror in (3, 2, 1, 0)]
        parts = [_round(part, h.dtype) for part in parts]
    return [part.to(tl.float32) for part in parts]


@triton.jit
def _round(exact: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_bf16():
        # A pair of bf16 whose low half is zero is already the fp32 value: one fast instruction.
        rounded = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [exact], tl.float32, True, 1
        )
    else:
        rounded = exact.to(DTYPE).to(tl.float32)
        rounded = tl.where(tl.abs(rounded) == float("inf"), exact, rounded)
    return rounded


@triton.jit
def _scales(parts: tl.tuple, LIMIT: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    largest = tl.abs(parts[0])
    for part in tl.static_range(1, len(parts)):
        largest = _larger(largest, tl.abs(parts[part]))
    amax = tl.reduce(largest.reshape(TOKENS, largest.numel // TOKENS), 1, _larger)
    return tl.where(amax == 0, 1.0, _larger(tl.div_rn(amax, LIMIT), _SMALLEST_SCALE))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A NaN wins, so that it reaches the scale and through it the output."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """One reciprocal a divisor, and a Newton step so that ties fall as in a true division."""
    reciprocal = tl.div_rn(1.0, divisor)
    estimate = x * reciprocal
    return tl.fma(tl.fma(estimate, -divisor, x), reciprocal, estimate)


@triton.jit
def _encode_nvfp4(values: tl.tensor, ROWS: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    blocks = values.reshape(ROWS, RUN // 16, 16)
    block_scales = encode_e4m3(_divide(tl.max(tl.abs(blocks), 2), 6.0))
    divisor = decode_e4m3(block_scales)
    scaled = _divide(blocks, tl.where(divisor == 0, 1.0, divisor)[:, :, None])
    # Count the midpoints passed; a value on one has not passed it, and so goes toward zero.
    nibbles = (scaled < 0).to(tl.int32) << 3
    for index in tl.static_range(7):
        nibbles += (tl.abs(scaled) > (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)[index]).to(tl.int32)
    low, high = nibbles.reshape(ROWS, RUN // 2, 2).split()
    return (low | (high << 4)).to(tl.uint8), block_scales
