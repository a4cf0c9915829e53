"""Planning `csrc/attention.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.attention.reference import TILE, Quantized
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import TensorMap, cuda_kernel, type_name

GROUP_ROWS = 64


class Schedule(NamedTuple):
    """None of it changes the result."""

    groups: int  # warpgroups, of 64 queries each
    stages: int  # tiles of keys, and of values, in shared memory
    ahead: bool  # a group starts a tile's scores before the last tile's product with the values
    turns: bool  # the groups start their products in a fixed order

    def shared_bytes(self, width: int, itemsize: int) -> int:
        stage = TILE * (width + (width + 8) * itemsize)
        return 2 * self.groups * GROUP_ROWS * width + self.stages * stage + 1024


def choose_schedule(is_fp8: bool) -> Schedule:
    return Schedule(groups=2, stages=4 if is_fp8 else 3, ahead=True, turns=True)


def attend(
    plan: PlanBuilder,
    y: Tensor,
    given: Quantized,
    length: int,
    is_causal: bool,
    dtype: torch.dtype,
    schedule: Schedule | None = None,
) -> None:
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    (batch, _, heads, width), (_, kv_heads, tiles) = y.shape, given.is_biased.shape
    require(max(given.q_scales.numel(), given.biases.numel()) < 2**31, "has too many tokens")
    is_fp8 = given.v.itemsize == 1
    schedule = schedule or choose_schedule(is_fp8)
    defines: dict[str, int | str] = {key.upper(): one for key, one in schedule._asdict().items()}
    defines |= {"D": width, "FP8": is_fp8, "CAUSAL": is_causal}
    defines |= {"OUT_TYPE": type_name(dtype), "BF16": dtype != torch.float16}
    layout = "TTTPPPPPPiiiii", 128 * (schedule.groups + 1)
    room = schedule.shared_bytes(width, given.v.itemsize)
    kernel = cuda_kernel(plan.target, "attention", *layout, defines, room)
    maps = (
        TensorMap(plan.rows(given.q), GROUP_ROWS, width, swizzle=width),
        TensorMap(plan.rows(given.k), TILE, width, swizzle=width),
        TensorMap(plan.rows(given.v), width),
    )
    facts = given.q_scales, given.k_scales, given.biases, given.is_biased, given.v_exponents
    jobs = batch * heads * ceil_div(length, GROUP_ROWS * schedule.groups)
    # Causal jobs differ in length, so the GPU deals them out.
    blocks = jobs if is_causal else min(jobs, plan.target.multiprocessors)
    sizes = jobs, heads, heads // kv_heads, length, tiles
    plan.launch(kernel, (blocks, 1), *maps, *facts, y, *sizes)
