"""A `PackedWeight` as the kernels of `csrc/weight_only_*.cu` take it."""

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.decoding import Coded, Decoder, Product, launch
from narrowlab.ops.decoding.streamed import MOST_TOKENS, slots
from narrowlab.ops.dispatch import require
from narrowlab.ops.weight_only.reference import PackedWeight
from narrowlab.runtime.builder import PlanBuilder


def product(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor | None,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Product:
    (codes, scales, block_scales), k = weight, weight.shape[1]
    if group := weight.group:
        coded = Coded(Decoder("int4", 4, k, group=group), codes, plan.cast(scales, torch.float16))
    elif block_scales is None:
        coded = Coded(Decoder("int8", 8, k), codes, row_scales=scales)
    else:
        coded = Coded(Decoder("nvfp4", 4, k), codes, block_scales, scale=scales)
    return Product(y, x, coded, bias, activation)


def simt(plan: PlanBuilder, product: Product) -> None:
    product.require_runs()
    require((m := product.y.shape[0]) <= MOST_TOKENS, f"takes at most {MOST_TOKENS} tokens")
    tokens = min(m, 4)
    grid = ceil_div(slots(product), 4), ceil_div(m, tokens)
    launch(plan, "simt", product, grid, 32 * 4, tokens=tokens, warps=4)


def dequantize(plan: PlanBuilder, y: Tensor, weight: PackedWeight, dtype: torch.dtype) -> None:
    require(dtype in FLOATS, f"does not take {dtype}")
    grid = ceil_div(y.numel() // 8, 32 * 8 * 4), 1
    launch(plan, "decode", product(plan, y, None, weight), grid, 32 * 8, warps=8, passes=4)
