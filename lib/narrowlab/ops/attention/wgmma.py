"""Planning `csrc/attention.cu`."""

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.attention.reference import TILE, Quantized
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import TensorMap, cuda_kernel, type_name

GROUP_ROWS = 64


def attend(
    plan: PlanBuilder, y: Tensor, given: Quantized, length: int, is_causal: bool, dtype: torch.dtype
) -> None:
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    (batch, _, heads, width), (_, kv_heads, tiles) = y.shape, given.is_biased.shape
    require(max(given.q_scales.numel(), given.biases.numel()) < 2**31, "has too many tokens")
    is_fp8 = given.v.itemsize == 1
    groups, stages = (3, 4) if is_fp8 else (2, 3)  # warpgroups; tiles of keys and values held
    defines: dict[str, int | str] = {"GROUPS": groups, "STAGES": stages}
    defines |= {"D": width, "FP8": is_fp8, "CAUSAL": is_causal}
    defines |= {"OUT_TYPE": type_name(dtype), "BF16": dtype != torch.float16}
    layout = "TTTPPPPPPiiiii", 128 * (groups + 1)
    stage = TILE * (width + (width + 8) * given.v.itemsize)
    room = 2 * groups * GROUP_ROWS * width + stages * stage + 2048
    kernel = cuda_kernel(plan.target, "attention", *layout, defines, room)
    maps = (
        TensorMap(plan.rows(given.q), GROUP_ROWS, width, swizzle=width),
        TensorMap(plan.rows(given.k), TILE, width, swizzle=width),
        TensorMap(plan.rows(given.v), width),
    )
    facts = given.q_scales, given.k_scales, given.biases, given.is_biased, given.v_exponents
    jobs = batch * heads * ceil_div(length, GROUP_ROWS * groups)
    # Causal jobs differ in length, so the GPU deals them out.
    blocks = jobs if is_causal else min(jobs, plan.target.multiprocessors)
    sizes = jobs, heads, heads // kv_heads, length, tiles
    plan.launch(kernel, (blocks, 1), *maps, *facts, y, *sizes)
