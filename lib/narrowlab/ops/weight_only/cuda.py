"""Planning the kernels of `csrc/weight_only_*.cu`, which are compiled for each layer's shape."""

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.dispatch import require
from narrowlab.ops.weight_only.reference import GATED, PackedWeight
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel

MOST_TOKENS = 2**16 - 1  # a grid has no more rows


def mma(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    """Chosen on an H100 and an H200: K is split until every multiprocessor has enough warps."""
    m, sms = x.shape[0], plan.target.multiprocessors
    tokens = 2 if m <= 2 else 32 if m > 16 else next_power_of_two(m)
    all_tiles = ceil_div(_slots(y, x, weight), 8 if activation in GATED else 16)
    steps = ceil_div(weight.codes.shape[1], 64)  # of one warp, were it alone

    def warps_for(per_sm: int, blocks: int, least: int, most: int) -> int:
        wanted = next_power_of_two(min(ceil_div(per_sm * sms, blocks), steps))
        return max(least, min(wanted, most))

    if tokens <= 4:
        tiles, warps = 1, warps_for(12 if weight.bits == 4 else 16, all_tiles, 2, 16)
        # Four steps in flight cost registers, which must not push blocks into a second wave.
        depth = 4 if all_tiles * warps <= 16 * sms or steps <= 4 * warps else 2
    else:  # x is now most of what a warp loads, so tiles share it where there are enough of them
        tiles = 2 if all_tiles > 2 * sms else 1
        warps, depth = warps_for(8, ceil_div(all_tiles, tiles), 4, 8), 2 if tokens <= 16 else 1
    tuning = {"TOKENS": tokens, "WARPS": warps, "TILES": tiles, "DEPTH": depth}
    _launch(plan, "mma", ceil_div(all_tiles, tiles), tuning, y, weight, x, bias, activation)


def simt(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    blocks, tuning = ceil_div(_slots(y, x, weight), 4), {"TOKENS": min(x.shape[0], 4), "WARPS": 4}
    _launch(plan, "simt", blocks, tuning, y, weight, x, bias, activation)


def dequantize(plan: PlanBuilder, y: Tensor, weight: PackedWeight, dtype: torch.dtype) -> None:
    require(dtype in FLOATS, f"does not take {dtype}")
    tuning = {"WARPS": 8, "PASSES": 4, "FP32": dtype == torch.float32}
    _launch(plan, "decode", ceil_div(y.numel() // 8, 32 * 8 * 4), tuning, y, weight)


def _slots(y: Tensor, x: Tensor, weight: PackedWeight) -> int:
    """The outputs that a fused kernel covers. NVFP4's come in the scales' bands of 128."""
    require(x.itemsize == 2, "needs bf16 or fp16 inputs")
    require(weight.codes.shape[1] % 16 == 0, "needs K divisible by 32")
    require(x.shape[0] <= MOST_TOKENS, f"takes at most {MOST_TOKENS} tokens")
    return y.shape[1] + (-y.shape[1] % 128 if weight.block_scales is not None else 0)


def _launch(
    plan: PlanBuilder,
    name: str,
    blocks: int,
    tuning: dict[str, int],
    y: Tensor,
    weight: PackedWeight,
    x: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """With no `x`, `y` is the decoded weight."""
    m, n = (0, y.shape[0]) if x is None else y.shape
    problem = {"BITS": weight.bits, "N": n, "K": weight.shape[1], "BF16": y.dtype != torch.float16}
    codes, scales, block_scales = weight
    if group := weight.group:
        block_scales = plan.cast(scales, torch.float16)
    defines = {"ACTIVATION": (activation or "none").upper(), "GROUP": group} | problem | tuning
    layout = "PPPPPPi", 32 * tuning["WARPS"]  # `Arguments` in weight_only.cuh
    kernel = cuda_kernel(plan.target, f"weight_only_{name}", *layout, defines, overlaps=m > 0)
    grid = blocks, ceil_div(m, tuning["TOKENS"]) if m else 1
    plan.launch(kernel, grid, x, codes, block_scales, None if group else scales, bias, y, m)
