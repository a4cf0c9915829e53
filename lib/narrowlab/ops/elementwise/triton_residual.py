"""A program holds one token in registers, so the stream and the branch are each read once."""

import triton
import triton.language as tl
from torch import Tensor

from narrowlab.numerics.sizes import next_power_of_two
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.triton import launch

VALUES_PER_WARP, MOST_WIDTH = 512, 2**15


def gated_residual(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    branch: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> None:
    batch, tokens, width = x.shape
    require(width <= MOST_WIDTH, f"needs a width of at most {MOST_WIDTH}")
    lanes, strides = next_power_of_two(width), (0, 0, 0) if gate is None else gate.stride()
    values = *plan.dense((x, branch, weight)), gate, y, float(eps), tokens, *strides[:2]
    row = {"LANE_STRIDE": strides[2], "D": width, "LANES": lanes}
    warps = min(max(1, lanes // VALUES_PER_WARP), 32)
    launch(
        plan, _gated_residual, (batch * tokens, 1), values, row | {"num_warps": warps}, strided=True
    )


@triton.jit(do_not_specialize=["tokens"])
def _gated_residual(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    item_stride: tl.tensor,
    token_stride: tl.tensor,
    LANE_STRIDE: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    at, live = row.to(tl.int64) * D + lane, lane < D
    branch = tl.load(branch_ptr + at, live, 0.0).to(tl.float32)
    x = tl.load(x_ptr + at, live)
    gain = 1.0
    if weight_ptr is not None:
        gain = tl.load(weight_ptr + lane, live).to(tl.float32)
    if gate_ptr is not None:
        item, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
        gate_ptr += item * item_stride + token * token_stride
        gain *= tl.load(gate_ptr + lane * LANE_STRIDE, live).to(tl.float32)
    if weight_ptr is not None:
        branch *= tl.rsqrt(tl.sum(branch * branch) / D + eps)
    tl.store(y_ptr + at, x.to(tl.float32) + branch * gain, live)
