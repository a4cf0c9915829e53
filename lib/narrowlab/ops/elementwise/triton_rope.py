"""A program takes several heads of one token, which share that token's row of the rotary table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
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
) -> None:
    batch, tokens, heads, width = x.shape
    lanes = next_power_of_two(width)
    rows = min(next_power_of_two(heads), max(1, TILE // lanes))
    grid = batch * tokens, ceil_div(heads, rows)
    values = x, weight, plan.dense(turns).view(torch.float32), y, float(eps)
    sizes = {"H": heads, "D": width, "ROWS": rows, "LANES": lanes}
    launch(plan, _norm_rope, grid, values, sizes | {"HALVES": halves})


@triton.jit
def _norm_rope(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    channel, within = lane, lane < D
    if HALVES:  # each half has half of the lanes
        channel = lane // (LANES // 2) * (D // 2) + lane % (LANES // 2)
        within = lane % (LANES // 2) < D // 2
    at, live = token * (H * D) + (head * D + channel), (head < H) & within
    x = tl.load(x_ptr + at, live, 0.0).to(tl.float32)
    turns = tl.load(turns_ptr + token * D + lane, lane < D, 0.0)

    if weight_ptr is not None:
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
    tl.store(y_ptr + at, turned.reshape(ROWS, LANES), live)
