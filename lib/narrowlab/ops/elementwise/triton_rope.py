"""A program takes several heads of one token, which share that token's row of the rotary table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.triton import launch

TILE = 4096  # values a program


def norm_rope(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    turns: Tensor,
    eps: float,
    halves: bool = False,
    before: Tensor | None = None,
    before_weight: Tensor | None = None,
) -> None:
    """A launch for each source, which is read where it lies if its tokens are evenly spaced."""
    (batch, length, heads, width), start = y.shape, 0
    lanes, table = next_power_of_two(width), plan.dense(turns).view(torch.float32)
    for source, gains in (before, before_weight), (x, weight):
        if source is None or not (tokens := source.shape[1]):
            continue
        is_whole, rows = gains is not None and gains.shape != (width,), next_power_of_two(heads)
        rows = rows if is_whole else min(rows, max(1, TILE // lanes))
        require(rows * lanes <= 8 * TILE, f"normalizes at most {8 * TILE} values together")
        flat = plan.reshape(source, batch * tokens, heads * width)
        flat = flat if flat.stride()[1] == 1 and plan.is_aligned(flat) else plan.dense(flat)
        place = (None, None, None) if tokens == length else (tokens, start, length)
        values = flat, plan.dense(gains), table, y, float(eps), *place
        sizes = {"H": heads, "D": width, "STRIDE": flat.stride()[0], "ROWS": rows, "LANES": lanes}
        sizes |= {
            "HALVES": halves,
            "WHOLE": is_whole,
            "num_warps": max(4, 4 * rows * lanes // TILE),
        }
        launch(
            plan, _norm_rope, (batch * tokens, ceil_div(heads, rows)), values, sizes, strided=True
        )
        start += tokens


@triton.jit(do_not_specialize=["tokens", "start", "length"])
def _norm_rope(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,  # of an item in x, if it is only a part of y
    start: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    HALVES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    source = tl.program_id(0).to(tl.int64)
    token = source
    if tokens is not None:
        token += (tl.program_id(0) // tokens).to(tl.int64) * (length - tokens) + start
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    channel, within = lane, lane < D
    if HALVES:  # each half has half of the lanes
        channel = lane // (LANES // 2) * (D // 2) + lane % (LANES // 2)
        within = lane % (LANES // 2) < D // 2
    at, live = head * D + channel, (head < H) & within
    x = tl.load(x_ptr + (source * STRIDE + at), live, 0.0).to(tl.float32)
    turns = tl.load(turns_ptr + token * D + lane, lane < D, 0.0)

    if WHOLE:
        weight = tl.load(weight_ptr + at, live, 0.0).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x) / (H * D) + eps) * weight
    elif weight_ptr is not None:
        weight = tl.load(weight_ptr + channel, within, 0.0).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps) * weight
    if HALVES:
        real, imaginary = x.reshape(ROWS, 2, LANES // 2).permute(0, 2, 1).split()
    else:
        real, imaginary = x.reshape(ROWS, LANES // 2, 2).split()
    cos, sin = turns.reshape(1, LANES // 2, 2).split()
    turned = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    if HALVES:
        turned = turned.permute(0, 2, 1)
    tl.store(y_ptr + (token * (H * D) + at), turned.reshape(ROWS, LANES), live)
