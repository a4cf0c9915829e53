"""Planning the kernels of `csrc/codebook_*.cu`, which are compiled for each layer's shape."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.decoding import Coded, Decoder, Product
from narrowlab.ops.decoding.streamed import MOST_TOKENS
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import Kernel, cuda_kernel
from narrowlab.runtime.target import Target


def product(
    plan: PlanBuilder, y: Tensor, x: Tensor, weight: CodebookWeight, bias: Tensor | None
) -> Product:
    indices, norms, centroids, bits, _, k, step = weight
    decoder = Decoder("codebook", bits, k, step is not None)
    return Product(y, x, Coded(decoder, indices, None, norms, centroids, step), bias)


def product_int8(
    plan: PlanBuilder,
    y: Tensor,
    a: Matrix,
    weight: CodebookWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Product:
    require(weight.bits <= 4, "needs at most 4 bits")
    return product(plan, y, a.codes, weight, bias)._replace(token_scales=a.scales)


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
    grid = blocks, ceil_div(m, tokens) if tokens else 1
    plan.launch(kernel, grid, indices, norms, centroids, step, x, scales, bias, y, m)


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
    return cuda_kernel(target, f"codebook_{name}", fields, 32 * tuning["WARPS"], defines)
