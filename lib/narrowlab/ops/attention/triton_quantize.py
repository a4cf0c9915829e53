"""Quantizing Q, K and V in one launch. A program takes one tile of one head of one of them."""

import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.scales import SMALLEST_SCALE
from narrowlab.ops.attention import reference
from narrowlab.ops.attention.reference import Quantized
from narrowlab.ops.triton_e4m3 import encode_e4m3
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA
from narrowlab.runtime.triton import launch

TILE, ROTATION = tl.constexpr(reference.TILE), tl.constexpr(reference.ROTATION)
SAMPLES, PEAK = tl.constexpr(reference.SAMPLES), tl.constexpr(reference.PEAK)
HIDDEN, LOG2_E = tl.constexpr(reference.HIDDEN), tl.constexpr(reference.LOG2_E)
SMALLEST = tl.constexpr(SMALLEST_SCALE)
CONVERT = tl.constexpr("""{ .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high}; }""")
WARPS = 8


def quantize(
    plan: PlanBuilder,
    out: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    pv: str,
) -> None:
    made, (_, heads, length, width), (_, kv_heads, count, _) = Quantized(*out), q.shape, k.shape
    sources = [one if one.stride()[3] == 1 else plan.dense(one) for one in (q, k, v)]
    strides = [step for one in sources for step in one.stride()[:3]]
    programs = made.q_scales.numel() // reference.TILE, made.is_biased.numel()
    sizes = heads, kv_heads, length, count, *programs
    values = (
        *sources,
        plan.dense(mask),
        *made,
        *strides,
        *sizes,
        reference.query_factor(scale, width),
    )
    constants = {"D": width, "FP8": pv == "fp8", "CONVERTS": plan.target.instructions >= ADA}
    grid = programs[0] + 2 * programs[1], 1
    launch(plan, _quantize, grid, values, constants | {"num_warps": WARPS}, strided=True)


@triton.jit
def interleaved(row: tl.tensor) -> tl.tensor:
    return row & ~14 | (row & 6) << 1 | (row & 8) >> 2


@triton.jit
def converted_e4m3(x: tl.tensor) -> tl.tensor:
    """As uint8. On Ada, Triton's own cast goes through fp16, and so rounds twice."""
    return tl.inline_asm_elementwise(CONVERT, "=r,f,f,f,f", [x], tl.uint8, True, 4)


@triton.jit(do_not_specialize=["heads", "kv_heads", "length", "count", "q_tiles", "k_tiles"])
def _quantize(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    q_codes: tl.tensor,
    q_scales: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    biases: tl.tensor,
    is_biased: tl.tensor,
    v_codes: tl.tensor,
    v_exponents: tl.tensor,
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_token: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_token: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_token: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    q_tiles: tl.tensor,
    k_tiles: tl.tensor,
    factor: tl.tensor,
    D: tl.constexpr,
    FP8: tl.constexpr,
    CONVERTS: tl.constexpr,
) -> None:
    """Values come first and queries last, which leaves in L2 what attention reads first."""
    program, row, channel = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, D)
    if program < k_tiles:
        head, first, at = _place(program, count)
        seen = _biases(mask, head, first + row, count) != HIDDEN
        x = _load(v + _start(head, kv_heads, v_batch, v_head), first + row, v_token, seen, D)
        exponent = tl.maximum((tl.max(_size_bits(x)) >> 23) - 126 - PEAK, -126)
        x *= ((127 - exponent) << 23).to(tl.float32, bitcast=True)
        place = interleaved(interleaved(channel))  # twice undoes once
        tl.store(
            v_codes + at * D + (place[None, :] * TILE + row[:, None]), _values(x, FP8, CONVERTS)
        )
        tl.store(v_exponents + program, exponent.to(tl.float32))
    elif program < 2 * k_tiles:
        head, first, at = _place(program - k_tiles, count)
        token = first + (interleaved(row) if FP8 else row)
        sampled = (2 * tl.arange(0, SAMPLES) + 1).to(tl.int64) * count // (2 * SAMPLES)
        bias = _biases(mask, head, token, count)
        is_sampled = _biases(mask, head, sampled, count) != HIDDEN
        keys = k + _start(head, kv_heads, k_batch, k_head)
        x = _load(keys, token, k_token, bias != HIDDEN, D)
        mean = tl.sum(_load(keys, sampled, k_token, is_sampled, D), 0)
        found = tl.maximum(tl.sum(is_sampled.to(tl.float32)), 1.0)
        mean = mean * (1 / SAMPLES) if mask is None else tl.div_rn(mean, found)
        x = _rotated(tl.where((bias != HIDDEN)[:, None], x - mean[None, :], 0.0))
        sizes = tl.max(_size_bits(x), 1).reshape(TILE // 8, 4, 2)
        quarters = _scale(tl.max(tl.max(sizes, 2), 0))
        inverses = (1 / quarters)[None, :, None].broadcast_to(sizes.shape).reshape(TILE)
        tl.store(k_codes + at * D + (row[:, None] * D + channel), _codes(x, inverses[:, None]))
        tl.store(k_scales + (program - k_tiles) * 4 + tl.arange(0, 4), quarters)
        tl.store(biases + at + row, bias)
        tl.store(is_biased + program - k_tiles, tl.max((bias != 0).to(tl.int32)))
    else:
        head, first, at = _place(program - 2 * k_tiles, length)
        queries = q + _start(head, heads, q_batch, q_head)
        x = _rotated(_load(queries, first + row, q_token, first + row < length, D)) * factor
        scales = _scale(tl.max(_size_bits(x), 1))
        tl.store(q_codes + at * D + (row[:, None] * D + channel), _codes(x, 1 / scales[:, None]))
        tl.store(q_scales + at + row, scales)


@triton.jit
def _place(tile: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's head, and its first token: in that head, and among all the padded ones."""
    each = tl.cdiv(tokens, TILE)
    return tile // each, tile % each * TILE, tile.to(tl.int64) * TILE


@triton.jit
def _start(
    head: tl.tensor, heads: tl.tensor, per_batch: tl.tensor, per_head: tl.tensor
) -> tl.tensor:
    return (head // heads).to(tl.int64) * per_batch + (head % heads).to(tl.int64) * per_head


@triton.jit
def _load(
    head: tl.tensor, token: tl.tensor, stride: tl.tensor, live: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    at = token.to(tl.int64)[:, None] * stride + tl.arange(0, D)
    return tl.load(head + at, live[:, None], 0.0).to(tl.float32)


@triton.jit
def _biases(mask: tl.tensor, head: tl.tensor, token: tl.tensor, count: tl.tensor) -> tl.tensor:
    biases = 0.0
    if mask is not None:
        biases = tl.load(mask + head.to(tl.int64) * count + token, token < count, 0.0) * LOG2_E
    return tl.where((token >= count) | (biases < HIDDEN), HIDDEN, biases)


@triton.jit
def _rotated(x: tl.tensor) -> tl.tensor:
    """An entry's sign flips for each base-4 digit in which its row and column are opposite."""
    unlike = tl.arange(0, ROTATION)[:, None] ^ tl.arange(0, ROTATION)
    opposite = unlike & unlike >> 1
    matrix = tl.where((opposite ^ opposite >> 2 ^ opposite >> 4) & 1 == 1, -0.125, 0.125)
    matrix = matrix.to(tl.bfloat16)
    if x.shape[1] == ROTATION:
        x = tl.dot(x.to(tl.bfloat16), matrix)
    else:
        even, odd = x.reshape(TILE, ROTATION, 2).split()
        sums, differences = (even + odd).to(tl.bfloat16), (even - odd).to(tl.bfloat16)
        x = tl.join(tl.dot(sums, matrix), tl.dot(differences, matrix)).reshape(x.shape)
    return x


@triton.jit
def _values(x: tl.tensor, FP8: tl.constexpr, CONVERTS: tl.constexpr) -> tl.tensor:
    if FP8:
        x = converted_e4m3(x) if CONVERTS else encode_e4m3(x)
    return x


@triton.jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """These order as the magnitudes do, and a NaN wins."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(size_bits: tl.tensor) -> tl.tensor:
    scale = size_bits.to(tl.float32, bitcast=True) / 127
    return tl.where(size_bits == 0, 1.0, tl.where(scale < SMALLEST, SMALLEST, scale))


@triton.jit
def _codes(x: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits."""
    return (x * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
