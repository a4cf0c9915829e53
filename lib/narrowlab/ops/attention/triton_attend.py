"""Attention for GPUs other than Hopper. A program takes some queries through all their keys."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.attention import reference
from narrowlab.ops.attention.reference import Quantized
from narrowlab.ops.dispatch import require
from narrowlab.ops.triton_e4m3 import decode_e4m3
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA
from narrowlab.runtime.triton import launch

ROWS, WARPS, STAGES = 64, 4, 2

TILE, PEAK, HIDDEN = map(tl.constexpr, (reference.TILE, reference.PEAK, reference.HIDDEN))
CONVERT = tl.constexpr("""{ .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high}; }""")


def attend(
    plan: PlanBuilder,
    y: Tensor,
    given: Quantized,
    length: int,
    is_causal: bool,
    dtype: torch.dtype,
    emulates: bool = False,
) -> None:
    (batch, _, heads, width), (_, kv_heads, tiles) = y.shape, given.is_biased.shape
    is_fp8 = given.v.itemsize == 1
    require(is_fp8 or not emulates, "is only for FP8")
    if is_fp8 and not emulates:
        require(not (lack := plan.target.lacks(ADA)), f"{lack}, for FP8")
    values = *given, y, heads, heads // kv_heads, length, tiles
    constants = {"D": width, "FP8": is_fp8, "EMULATES": emulates, "CAUSAL": is_causal}
    constants |= {"ROWS": ROWS, "num_warps": WARPS, "num_stages": STAGES}
    launch(plan, _attend, (batch * heads * ceil_div(length, ROWS), 1), values, constants)


emulate = partial(attend, emulates=True)


@triton.jit(do_not_specialize=["heads", "served", "length", "tiles"])
def _attend(
    q_codes: tl.tensor,
    q_scales: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    biases: tl.tensor,
    is_biased: tl.tensor,
    v_codes: tl.tensor,
    v_exponents: tl.tensor,
    y: tl.tensor,
    heads: tl.tensor,
    served: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    D: tl.constexpr,
    FP8: tl.constexpr,
    EMULATES: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    each, key, channel = tl.cdiv(length, ROWS), tl.arange(0, TILE), tl.arange(0, D)
    head, first = (
        (tl.program_id(0) // each).to(tl.int64),
        (each - 1 - tl.program_id(0) % each) * ROWS,
    )
    token = first + tl.arange(0, ROWS)
    query = head * tl.cdiv(length, TILE) * TILE + token
    q, q_scale = tl.load(q_codes + query[:, None] * D + channel), tl.load(q_scales + query)
    k_row = _interleaved(_interleaved(key)) if FP8 else key  # twice undoes once
    v_row = _interleaved(_interleaved(channel))

    mixed, total = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS,), tl.float32)
    most, depth = tl.full((ROWS,), HIDDEN, tl.float32), tl.zeros((ROWS,), tl.float32)
    v_most, v_depth = tl.full((), HIDDEN, tl.float32), tl.zeros((), tl.float32)
    for tile in range(tl.minimum(tiles, first // TILE + 1) if CAUSAL else tiles):
        at = head // served * tiles + tile
        k = tl.load(k_codes + at * (TILE * D) + (k_row[None, :] * D + channel[:, None]))
        k_scale = tl.load(k_scales + at * 4 + k_row // 2 % 4)
        logits = tl.dot(q, k).to(tl.float32) * k_scale[None, :] * q_scale[:, None]
        logits += tl.load(biases + at * TILE + k_row)[None, :]
        if CAUSAL:
            logits = tl.where(tile * TILE + key[None, :] > token[:, None], 2 * HIDDEN, logits)
        peak = tl.maximum(tl.max(logits, 1), HIDDEN)
        weights = tl.exp2(logits - peak[:, None] + PEAK)
        v = tl.load(v_codes + at * (TILE * D) + (v_row[None, :] * TILE + key[:, None]))
        if EMULATES:  # bf16 holds any E4M3
            large = (weights.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            large = tl.maximum(large, 2.0**-6) * 2.0**20
            weights, v = weights + large - large, decode_e4m3(v).to(tl.bfloat16)
        elif FP8:
            weights = _converted_e4m3(weights).to(tl.float8e4nv, bitcast=True)
            v = v.to(tl.float8e4nv, bitcast=True)
        weights = weights.to(v.dtype)
        most, depth, factor = _move_to(most, depth, peak)
        v_most, v_depth, v_factor = _move_to(v_most, v_depth, tl.load(v_exponents + at))
        total = total * factor + tl.sum(weights.to(tl.float32), 1)
        factor *= v_factor
        if FP8 and not EMULATES:  # whose sums keep too few bits to run across tiles
            mixed = tl.fma(mixed, factor[:, None], tl.dot(weights, v))
        else:
            mixed = tl.dot(weights, v, mixed * factor[:, None])

    mixed = mixed / total[:, None] * tl.exp2(v_most - v_depth)
    row = (head // heads * length + token) * heads + head % heads
    tl.store(y + row[:, None] * D + channel, mixed, token[:, None] < length)


@triton.jit
def _move_to(most: tl.tensor, depth: tl.tensor, exponent: tl.tensor) -> tuple[tl.tensor, ...]:
    """As `Level` in attention_softmax.cuh, which keeps the sums in the units of the latest tile."""
    new_most = tl.maximum(most, exponent)
    new_depth = tl.minimum(new_most - exponent, 40.0)
    return new_most, new_depth, tl.exp2((most - new_most) + (new_depth - depth))


@triton.jit
def _interleaved(row: tl.tensor) -> tl.tensor:
    return row & ~14 | (row & 6) << 1 | (row & 8) >> 2


@triton.jit
def _converted_e4m3(x: tl.tensor) -> tl.tensor:
    """As uint8. On Ada, Triton's own cast goes through fp16, and so rounds twice."""
    return tl.inline_asm_elementwise(CONVERT, "=r,f,f,f,f", [x], tl.uint8, True, 4)
