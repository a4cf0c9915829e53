"""Planning the kernels of `csrc/codebook_*.cu`, which are compiled for each layer's shape."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.codebook import tiling
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import Kernel, TensorMap, cuda_kernel
from narrowlab.runtime.target import Target

MOST_TOKENS = 2**16 - 1  # a grid has no more rows
WGMMA_SHARED_BYTES = 227 << 10


def mma(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    weight: CodebookWeight,
    bias: Tensor | None,
    scales: Tensor | None = None,
) -> None:
    """Chosen on an H100: one block a multiprocessor, unless that would take too many tiles."""
    require(x.itemsize <= 2, "needs bf16 or fp16 inputs")
    require(weight.k % 32 == 0, "needs K divisible by 32")
    m, sms, all_tiles = x.shape[0], plan.target.multiprocessors, ceil_div(weight.n, 8)
    tokens, waves = 8 if m <= 8 else 16 if m <= 16 else 32, ceil_div(all_tiles, 4 * sms)
    tiles = ceil_div(all_tiles, sms * waves)
    if tokens == 8:
        warps, depth = (16, 2) if waves == 1 and weight.k > 32 * 128 else (8, 3)
    else:  # x now takes most of the registers
        warps, depth = (12 if waves == 1 else 8, 2) if tokens == 16 else (8, 1)
    tuning = {"TOKENS": tokens, "WARPS": warps, "TILES": tiles, "DEPTH": depth}
    _launch(plan, "mma", ceil_div(all_tiles, tiles), tuning, y, x, weight, bias, scales)


def mma_int8(
    plan: PlanBuilder,
    y: Tensor,
    a: Matrix,
    weight: CodebookWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    mma(plan, y, a.codes, weight, bias, a.scales)


def wgmma(
    plan: PlanBuilder, y: Tensor, x: Tensor, weight: CodebookWeight, bias: Tensor | None
) -> None:
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(x.itemsize == 2, "needs bf16 or fp16 inputs")
    fits = weight.bits <= 4 and weight.k % 128 == 0 and weight.n % 4 == 0
    require(fits, "needs at most 4 bits, K divisible by 128, and N by 4")
    tokens = tiling.tokens_a_block(x.shape[0], weight.n, plan.target.multiprocessors)
    teams = 2 if tokens <= 112 else 1  # beyond that, two have neither the registers nor the memory
    tuning = {
        "TOKENS": tokens,
        "TEAMS": teams,
        "WARPS": 8 * teams + 4,
        "SHARED_BYTES": WGMMA_SHARED_BYTES,
    }
    _launch(plan, "wgmma", ceil_div(weight.n, tiling.OUTPUTS), tuning, y, x, weight, bias)


def simt(
    plan: PlanBuilder, y: Tensor, x: Tensor, weight: CodebookWeight, bias: Tensor | None
) -> None:
    tuning = {"TOKENS": min(x.shape[0], 4), "WARPS": 4}
    _launch(plan, "simt", ceil_div(weight.n, 4), tuning, y, x, weight, bias)


def decode(
    plan: PlanBuilder,
    y: Tensor,
    weight: CodebookWeight,
    dtype: torch.dtype,
    scales: Tensor | None = None,
) -> None:
    """Tuned on an H100. The kernel takes only a type from its x."""
    blocks = ceil_div(y.numel() * y.itemsize, 16 * 32 * 8 * 12)
    _launch(plan, "decode", blocks, {"WARPS": 8, "PASSES": 12}, y, y, weight, None, scales)


def decoded(
    plan: PlanBuilder, y: Tensor, x: Tensor, weight: CodebookWeight, bias: Tensor | None
) -> None:
    """The decoded weight, rounded to the dtype of `x`, lives for this call only."""
    decode(plan, values := plan.empty((weight.n, weight.k), x.dtype), weight, x.dtype)
    plan.call(functional.linear, x, values, plan.cast(bias, x.dtype), into=y)


def decoded_int8(
    plan: PlanBuilder,
    y: Tensor,
    a: Matrix,
    weight: CodebookWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    levels = plan.empty((weight.n, weight.k), torch.int8)
    scales = plan.empty((weight.n,), torch.float32)
    decode(plan, levels, weight, torch.int8, scales)
    scaled_gemm.plan(plan, a, Matrix("int8", weight.k, levels, scales), bias, dtype, out=y)


def _launch(
    plan: PlanBuilder,
    name: str,
    blocks: int,
    tuning: dict[str, int],
    y: Tensor,
    x: Tensor,
    weight: CodebookWeight,
    bias: Tensor | None,
    scales: Tensor | None = None,
) -> None:
    (indices, norms, centroids, *sizes, step), m, tokens = weight, x.shape[0], tuning.get("TOKENS")
    require(y.dtype in (*FLOATS, torch.int8), f"does not take {y.dtype}")
    require(not tokens or m <= MOST_TOKENS, f"takes at most {MOST_TOKENS} tokens")
    dtypes = x.dtype, y.dtype, norms.dtype, (y if bias is None else bias).dtype
    kernel = _kernel(plan.target, name, tuple(sizes), dtypes, **tuning)
    maps = [TensorMap(x, tuning["TOKENS"])] if name == "wgmma" else []
    grid = blocks, ceil_div(m, tokens) if tokens else 1
    plan.launch(kernel, grid, *maps, indices, norms, centroids, step, x, scales, bias, y, m)


@cache
def _kernel(
    target: Target,
    name: str,
    sizes: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    **tuning: int,
) -> Kernel:
    values = (
        *sizes,
        *[str(dtype).removeprefix("torch.") for dtype in dtypes],
        dtypes[1] != torch.float16,
    )
    keys = "BITS", "N", "K", "INPUT", "OUTPUT", "NORM", "BIAS", "BF16"
    defines, fields = dict(zip(keys, values, strict=True)) | tuning, "PPPPPPPPi"  # see codebook.cuh
    if name == "wgmma":
        defines["SUMS"] = ",".join(f"SUM({5 + i})" for i in range(tuning["TOKENS"] // 2))
        fields = "T" + fields
    threads, shared_bytes = 32 * tuning["WARPS"], tuning.get("SHARED_BYTES", 0)
    return cuda_kernel(target, f"codebook_{name}", fields, threads, defines, shared_bytes)
