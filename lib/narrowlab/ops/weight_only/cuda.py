"""Launching the kernels of `csrc/weight_only_*.cu`, which are compiled for each layer's shape."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.weight_only.reference import GATED, PackedWeight, activate
from narrowlab.runtime.device import multiprocessors, without_autocast
from narrowlab.runtime.launch import Kernel

ARGUMENTS = struct.Struct("6Pi4x")  # `Arguments` in weight_only.cuh


class Problem(NamedTuple):
    bits: int
    n: int  # outputs: half the rows, if gated
    k: int
    activation: str | None
    dtype: torch.dtype

    @property
    def slots(self) -> int:
        """W4 rows are taken in the order of their scales, which come in bands of 128."""
        return self.n + -self.n % 128 if self.bits == 4 else self.n


class Plan(NamedTuple):
    source: str
    defines: dict[str, int | str]
    blocks: int  # for each group of tokens


Planner = Callable[[Problem, int, int], Plan]  # also given the tokens a block, and the SM count


def _plan(source: str, problem: Problem, blocks: int, **tuning: int) -> Plan:
    defines: dict[str, int | str] = {
        "BITS": problem.bits,
        "N": problem.n,
        "K": problem.k,
        "ACTIVATION": (problem.activation or "none").upper(),
        "BF16": int(problem.dtype != torch.float16),
    }
    return Plan(f"weight_only_{source}", defines | tuning, blocks)


def plan_mma(problem: Problem, tokens: int, sms: int) -> Plan:
    """Chosen on an H100 and an H200: K is split until every multiprocessor has enough warps."""
    all_tiles = ceil_div(problem.slots, 8 if problem.activation in GATED else 16)
    steps = ceil_div(problem.k * problem.bits // 8, 64)  # of one warp, were it alone

    def warps_for(per_sm: int, blocks: int, least: int, most: int) -> int:
        wanted = next_power_of_two(min(ceil_div(per_sm * sms, blocks), steps))
        return max(least, min(wanted, most))

    if tokens <= 4:
        tiles, warps = 1, warps_for(12 if problem.bits == 4 else 16, all_tiles, 2, 16)
        # Four steps in flight cost registers, which must not push blocks into a second wave.
        depth = 4 if all_tiles * warps <= 16 * sms or steps <= 4 * warps else 2
    else:  # x is now most of what a warp loads, so tiles share it where there are enough of them
        tiles = 2 if all_tiles > 2 * sms else 1
        warps, depth = warps_for(8, ceil_div(all_tiles, tiles), 4, 8), 2 if tokens <= 16 else 1
    tuning = {"TOKENS": tokens, "WARPS": warps, "TILES": tiles, "DEPTH": depth}
    return _plan("mma", problem, ceil_div(all_tiles, tiles), **tuning)


def plan_simt(problem: Problem, tokens: int, sms: int) -> Plan:
    return _plan("simt", problem, ceil_div(problem.slots, 4), TOKENS=tokens, WARPS=4)


def plan_decode(problem: Problem, tokens: int, sms: int) -> Plan:
    warps, passes = 8, 4
    blocks = ceil_div(problem.n * problem.k // 8, 32 * warps * passes)
    is_wide = int(problem.dtype == torch.float32)
    return _plan("decode", problem, blocks, WARPS=warps, PASSES=passes, FP32=is_wide)


@cache
def _kernel(
    planner: Planner, tokens: int, device: torch.device, *problem: Any
) -> tuple[Kernel, int]:
    plan = planner(Problem(*problem), tokens, multiprocessors(device))
    threads, overlaps = 32 * int(plan.defines["WARPS"]), planner is not plan_decode
    return Kernel(plan.source, plan.defines, device, threads, overlaps), plan.blocks


def _multiply(
    planner: Planner,
    tokens: int,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
) -> Tensor:
    (m, k), (codes, scales, block_scales) = x.shape, weight
    n = codes.shape[0] // 2 if activation in GATED else codes.shape[0]
    kernel, blocks = _kernel(planner, tokens, x.device, weight.bits, n, k, activation, x.dtype)
    if x.data_ptr() % 16:
        x = x.clone()
    y = x.new_empty(m, n) if out is None else out
    arguments = ARGUMENTS.pack(
        x.data_ptr(),
        codes.data_ptr(),
        0 if block_scales is None else block_scales.data_ptr(),
        scales.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        y.data_ptr(),
        m,
    )
    kernel.launch(blocks, ceil_div(m, tokens), arguments)
    return y


def mma(x: Tensor, *rest: Any) -> Tensor:
    m = x.shape[0]
    return _multiply(plan_mma, 2 if m <= 2 else 32 if m > 16 else next_power_of_two(m), x, *rest)


def simt(x: Tensor, *rest: Any) -> Tensor:
    return _multiply(plan_simt, min(x.shape[0], 4), x, *rest)


def decoded(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: str | None, out: Tensor | None
) -> Tensor:
    """The decoded weight, rounded to the dtype of `x`, lives for this call only."""
    with without_autocast(x.device):
        y = activate(functional.linear(x, dequantize(*weight, x.dtype), bias), activation)
    return y if out is None else out.copy_(y)


def dequantize(
    codes: Tensor, scales: Tensor, block_scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    weight = PackedWeight(codes, scales, block_scales)
    kernel, blocks = _kernel(plan_decode, 0, codes.device, weight.bits, *weight.shape, None, dtype)
    values = codes.new_empty(weight.shape, dtype=dtype)
    blocks_pointer = 0 if block_scales is None else block_scales.data_ptr()
    pointers = codes.data_ptr(), blocks_pointer, scales.data_ptr(), 0, values.data_ptr()
    kernel.launch(blocks, 1, ARGUMENTS.pack(0, *pointers, 0))
    return values
