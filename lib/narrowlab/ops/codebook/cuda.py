"""Launching the kernels of `csrc/codebook_*.cu`, which are compiled for each layer's shape."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.codebook import dense, tiling
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.gemm import scaled_gemm
from narrowlab.ops.weight_only.cuda import Plan
from narrowlab.runtime.device import multiprocessors
from narrowlab.runtime.launch import Kernel, address, aligned, tensor_map

ARGUMENTS = struct.Struct("8Pi60x")  # `Arguments` in codebook.cuh, padded as it is after a map
TYPES = ("INPUT", "OUTPUT", "NORM", "BIAS")
WGMMA_SHARED_BYTES = 227 << 10


class Problem(NamedTuple):
    bits: int
    n: int
    k: int
    input: torch.dtype
    output: torch.dtype
    norm: torch.dtype
    bias: torch.dtype


Planner = Callable[[Problem, int, int], Plan]  # also given the tokens a block, and the SM count


def _plan(source: str, problem: Problem, blocks: int, **tuning: int) -> Plan:
    names = (str(dtype).removeprefix("torch.") for dtype in problem[3:])
    sizes = {"BITS": problem.bits, "N": problem.n, "K": problem.k}
    defines: dict[str, int | str] = {
        "BF16": int(problem.output != torch.float16),
        **sizes,
        **tuning,
    }
    return Plan(f"codebook_{source}", defines | dict(zip(TYPES, names, strict=True)), blocks)


def plan_mma(problem: Problem, tokens: int, sms: int) -> Plan:
    """Chosen on an H100: one block a multiprocessor, unless that would take too many tiles."""
    all_tiles, steps = ceil_div(problem.n, 8), ceil_div(problem.k, 128)
    waves = ceil_div(all_tiles, 4 * sms)
    tiles = ceil_div(all_tiles, sms * waves)
    if tokens == 8:
        warps, depth = (16, 2) if waves == 1 and steps > 32 else (8, 3)
    else:  # x now takes most of the registers
        warps, depth = (12 if waves == 1 else 8, 2) if tokens == 16 else (8, 1)
    tuning = {"TOKENS": tokens, "WARPS": warps, "TILES": tiles, "DEPTH": depth}
    return _plan("mma", problem, ceil_div(all_tiles, tiles), **tuning)


def plan_wgmma(problem: Problem, tokens: int, sms: int) -> Plan:
    teams = 2 if tokens <= 112 else 1  # beyond that, two have neither the registers nor the memory
    tuning = {"TOKENS": tokens, "TEAMS": teams, "WARPS": 8 * teams + 4}
    blocks = ceil_div(problem.n, tiling.OUTPUTS)
    plan = _plan("wgmma", problem, blocks, **tuning, SHARED_BYTES=WGMMA_SHARED_BYTES)
    plan.defines["SUMS"] = ",".join(f"SUM({5 + i})" for i in range(tokens // 2))
    return plan


def plan_simt(problem: Problem, tokens: int, sms: int) -> Plan:
    return _plan("simt", problem, ceil_div(problem.n, 4), TOKENS=tokens, WARPS=4)


def plan_decode(problem: Problem, tokens: int, sms: int) -> Plan:
    warps, passes = 8, 12  # chosen on an H100
    blocks = ceil_div(problem.n * problem.k * problem.output.itemsize, 16 * 32 * warps * passes)
    return _plan("decode", problem, blocks, WARPS=warps, PASSES=passes)


@cache
def _kernel(
    planner: Planner, tokens: int, device: torch.device, *problem: Any
) -> tuple[Kernel, int]:
    plan = planner(Problem(*problem), tokens, multiprocessors(device))
    threads, shared = 32 * int(plan.defines["WARPS"]), int(plan.defines.get("SHARED_BYTES", 0))
    return Kernel(plan.source, plan.defines, device, threads, True, shared), plan.blocks


def _launch(
    planner: Planner,
    tokens: int,
    x: Tensor,
    scales: Tensor | None,
    weight: CodebookWeight,
    bias: Tensor | None,
    y: Tensor,
) -> Tensor:
    """Decoding has no `tokens`, and its `x` only gives a type."""
    indices, norms, centroids, bits, n, k, step = weight
    types = x.dtype, y.dtype, norms.dtype, (y if bias is None else bias).dtype
    kernel, blocks = _kernel(planner, tokens, y.device, bits, n, k, *types)
    x, indices, m = aligned(x), aligned(indices), x.shape[0]
    parts = indices, norms, centroids, step, x, scales, bias, y
    arguments = ARGUMENTS.pack(*map(address, parts), m)
    if planner is plan_wgmma:
        arguments = tensor_map(x.data_ptr(), kernel.index, m, 2 * k, tokens) + arguments
    kernel.launch(blocks, ceil_div(m, tokens) if tokens else 1, arguments)
    return y


def _mma_tokens(m: int) -> int:
    return 8 if m <= 8 else 16 if m <= 16 else 32


def mma(x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None) -> Tensor:
    m = x.shape[0]
    y = x.new_empty(m, weight.n) if out is None else out
    return _launch(plan_mma, _mma_tokens(m), x, None, weight, bias, y)


def wgmma(x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and out.data_ptr() % 8:
        return out.copy_(wgmma(x, weight, bias, None))
    m = x.shape[0]
    y = x.new_empty(m, weight.n) if out is None else out
    tokens = tiling.tokens_a_block(m, weight.n, multiprocessors(x.device))
    return _launch(plan_wgmma, tokens, x, None, weight, bias, y)


def mma_int8(
    codes: Tensor, scales: Tensor, weight: CodebookWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    m = codes.shape[0]
    y = codes.new_empty(m, weight.n, dtype=dtype)
    return _launch(plan_mma, _mma_tokens(m), codes, scales, weight, bias, y)


def simt(x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None) -> Tensor:
    m = x.shape[0]
    y = x.new_empty(m, weight.n) if out is None else out
    return _launch(plan_simt, min(m, 4), x, None, weight, bias, y)


def decode(into: Tensor, weight: CodebookWeight) -> Tensor:
    if into.data_ptr() % 16:
        return into.copy_(decode(torch.empty_like(into), weight))
    return _launch(plan_decode, 0, into, None, weight, None, into)


def decode_int8(weight: CodebookWeight) -> tuple[Tensor, Tensor]:
    levels = weight.centroids.new_empty(weight.n, weight.k)
    scales = levels.new_empty(weight.n, dtype=torch.float32)
    return _launch(plan_decode, 0, levels, scales, weight, None, levels), scales


def decoded(x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """The decoded weight, rounded to the dtype of `x`, lives for this call only."""
    return dense.multiply(x, decode(x.new_empty(weight.n, weight.k), weight), bias, out)


def decoded_int8(
    codes: Tensor, scales: Tensor, weight: CodebookWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return scaled_gemm(codes, scales, *decode_int8(weight), bias, dtype)
