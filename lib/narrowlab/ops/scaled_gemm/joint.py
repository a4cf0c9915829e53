"""Several layers' products of int8 tokens, each with any low-rank adapters.

An adapter's first matrix is quantized as tokens are, on each call. So the tokens need no 16-bit
copy, and nothing is kept that a change to the adapter could leave stale.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.decoding import MANY
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import cuda as quantizer
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm, wgmma
from narrowlab.ops.self_check import first_rows
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

RANKS = 8  # that a thread of the GEMM reads at once
LOWERING = wgmma.Tile(64, 64)  # whatever the ranks, so that one kernel serves them all


class Adapter(NamedTuple):
    """Adds strength·x·downᵀ·upᵀ."""

    down: Tensor  # (rank, K)
    up: Tensor  # (N, rank)
    strength: float


class Layer(NamedTuple):
    source: int  # of its tokens
    weight: Matrix
    bias: Tensor | None
    adapters: list[Adapter]


def reference(
    tokens: list[Matrix], layers: list[Layer], rotation: int, dtype: torch.dtype
) -> list[Tensor]:
    """Each layer's result, rounded once. All the tokens are rotated in blocks of `rotation`."""
    results = []
    for source, weight, bias, adapters in layers:
        y = scaled_gemm.reference(tokens[source], weight, bias, torch.float32)
        for down, up, strength in adapters:
            codes = quantize_tokens.reference(down.to(dtype), "int8", rotation)
            lowered = scaled_gemm.reference(tokens[source], codes, None, dtype) * strength
            y.addmm_(lowered.float(), up.to(dtype).float().T)
        results.append(y.to(dtype))
    return results


def _apart(
    plan: PlanBuilder,
    out: list[Tensor],
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
) -> None:
    for y, (source, weight, bias, adapters) in zip(out, layers, strict=True):
        # A product may read its weights while a quantizer runs, so the layer's own comes next.
        downs = [
            quantize_tokens.plan(plan, plan.cast(one.down, dtype), "int8", rotation)
            for one in adapters
        ]
        scaled_gemm.plan(plan, tokens[source], weight, bias, dtype, out=y)
        for down, (_, up, strength) in zip(downs, adapters, strict=True):
            lowered = scaled_gemm.plan(plan, tokens[source], down, None, dtype)
            plan.call(_add_product, y, lowered, up, strength)


def _add_product(y: Tensor, lowered: Tensor, up: Tensor, strength: float) -> None:
    y.addmm_(lowered * strength, up.to(y.dtype).T)


def _together(
    plan: PlanBuilder,
    out: list[Tensor],
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
) -> None:
    """One launch lowers the tokens for all the adapters, and the next does the rest."""
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(len(layers) <= wgmma.MOST_PRODUCTS, f"takes at most {wgmma.MOST_PRODUCTS} layers")
    count = sum(len(one.adapters) for one in layers)
    require(count <= wgmma.MOST_ADAPTERS, f"takes at most {wgmma.MOST_ADAPTERS} adapters")
    biases = {None if one.bias is None else one.bias.dtype for one in layers}
    require(len(biases) == 1, "needs biases of one type, or none")
    lowerings, lowered = [], {}
    for index, x in enumerate(tokens):
        own = [one for layer in layers if layer.source == index for one in layer.adapters]
        if own:
            lowering, adapters = _lowering(plan, x, own, rotation, dtype)
            lowerings.append(lowering)
            lowered[index] = iter(adapters)
    if lowerings:
        wgmma.launch(plan, lowerings, tile=LOWERING)
    products = [
        wgmma.Product(y, tokens[source], weight, bias, [next(lowered[source]) for _ in adapters])
        for y, (source, weight, bias, adapters) in zip(out, layers, strict=True)
    ]
    wgmma.launch(plan, products)


def _lowering(
    plan: PlanBuilder, x: Matrix, adapters: list[Adapter], rotation: int, dtype: torch.dtype
) -> tuple[wgmma.Product, list[wgmma.Lowered]]:
    """The product of `x` with all the first matrices, and each adapter's share of its result."""
    downs = [_padded(plan, one.down, 0, dtype) for one in adapters]
    *starts, end = accumulate((down.shape[0] for down in downs), initial=0)
    # The copy engine is slow beyond a matrix, so this one fills its tiles. The rest goes unread.
    rows = end + -end % LOWERING.n
    codes, scales = plan.empty((rows, x.k), torch.int8), plan.empty((rows,), torch.float32)
    y, shares = plan.empty((x.rows, rows), dtype), []
    for start, down, (_, up, strength) in zip(starts, downs, adapters, strict=True):
        part = Matrix("int8", x.k, codes[start:], scales[start:])
        quantizer.quantize_tokens(plan, part, down, "int8", rotation)
        shares.append(wgmma.Lowered(y, start, _padded(plan, up, 1, dtype), strength))
    return wgmma.Product(y, x, Matrix("int8", x.k, codes, scales)), shares


def _padded(plan: PlanBuilder, matrix: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and with zeros up to a multiple of `RANKS` along `axis`."""
    matrix, missing = plan.cast(matrix, dtype), -matrix.shape[axis] % RANKS
    if not missing:
        return matrix
    rows, columns = (0, missing) if axis else (missing, 0)
    shape = matrix.shape[0] + rows, matrix.shape[1] + columns
    return plan.call(functional.pad, matrix, (0, columns, 0, rows), into=plan.empty(shape, dtype))


def _is_few(target: Target, tokens: list[Matrix], layers: list[Layer], *_: Any) -> bool:
    """Then a layer's own kernels do better, which read its weights as they are stored."""
    is_packed = any(one.weight.encoding != "int8" for one in layers)
    return max(one.rows for one in tokens) <= (MANY if is_packed else 8)


joint_gemm = Op(
    "joint_gemm",
    reference,
    lambda plan, tokens, layers, _, dtype: [
        plan.empty((tokens[one.source].rows, one.weight.rows), dtype) for one in layers
    ],
    Impl("wgmma", _together, _is_few),
    Impl("apart", _apart),
    Impl("apart_on_cpu", _apart, device="cpu"),
    sample=lambda tokens, *rest: (*first_rows(tokens), *rest),
    arithmetic=True,
)
