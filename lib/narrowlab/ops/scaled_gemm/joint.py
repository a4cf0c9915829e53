"""Several layers' products of int8 tokens, each with any low-rank adapters and an ending.

An adapter's first matrix is quantized as tokens are, on each call. So the tokens need no 16-bit
copy, and nothing is kept that a change to the adapter could leave stale.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.decoding import MANY
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import cuda as quantizer
from narrowlab.ops.quantize import produce, quantize_tokens
from narrowlab.ops.quantize.spec import Operands, Spec
from narrowlab.ops.scaled_gemm import FEW_PLAIN, scaled_gemm, wgmma
from narrowlab.ops.scaled_gemm.endings import Residual, Rotary
from narrowlab.ops.self_check import ROWS, first_rows
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.plan import replaced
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
    ending: Residual | Rotary | None = None


def reference(
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
    gated: bool = False,
) -> list[Tensor]:
    """Each layer's result or, if they are `gated`, SwiGLU of each two, which have no endings.

    A product is rounded once, with its adapters. All tokens are rotated in blocks of `rotation`.
    """
    results = []
    for source, weight, bias, adapters, ending in layers:
        y = scaled_gemm.reference(tokens[source], weight, bias, torch.float32)
        for down, up, strength in adapters:
            codes = quantize_tokens.reference(down.to(dtype), "int8", rotation)
            lowered = scaled_gemm.reference(tokens[source], codes, None, dtype) * strength
            y.addmm_(lowered.float(), up.to(dtype).float().T)
        y = y.to(dtype)
        if ending:
            shape, _ = ending.layout(weight.rows, dtype)  # a sample has whole items only
            op, *arguments = ending.as_op(y.flatten()[: math.prod(shape)].view(shape))
            y = op.reference(*arguments)
        results.append(y)
    return [produce.reference(*one)[0] for one in _swiglus(results)] if gated else results


def _swiglus(products: list[Tensor]) -> list[tuple[Tensor, Operands, Spec]]:
    spec = Spec("swiglu", 0.0, None, 1, None, products[0].dtype)
    pairs = zip(products[::2], products[1::2], strict=True)
    return [(gate, Operands(up), spec) for gate, up in pairs]


def _apart(
    plan: PlanBuilder,
    out: list[Tensor],
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
    gated: bool = False,
) -> None:
    products = []
    for index, (source, weight, bias, adapters, ending) in enumerate(layers):
        y = plan.empty((tokens[source].rows, weight.rows), dtype) if gated or ending else out[index]
        # A product may read its weights while a quantizer runs, so the layer's own comes next.
        downs = [
            quantize_tokens.plan(plan, plan.cast(one.down, dtype), "int8", rotation)
            for one in adapters
        ]
        products.append(scaled_gemm.plan(plan, tokens[source], weight, bias, dtype, out=y))
        for down, (_, up, strength) in zip(downs, adapters, strict=True):
            lowered = scaled_gemm.plan(plan, tokens[source], down, None, dtype)
            plan.call(_add_product, y, lowered, up, strength)
        if ending:
            op, *arguments = ending.as_op(y.view(out[index].shape))
            op.plan(plan, *arguments, out=out[index])
    if gated:
        for y, given in zip(out, _swiglus(products), strict=True):
            produce.plan(plan, *given, out=[y])


def _add_product(y: Tensor, lowered: Tensor, up: Tensor, strength: float) -> None:
    y.addmm_(lowered * strength, up.to(y.dtype).T)


def _together(
    plan: PlanBuilder,
    out: list[Tensor],
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
    gated: bool = False,
) -> None:
    """One launch lowers the tokens for all the adapters, and the next does the rest."""
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(len(layers) <= wgmma.MOST_PRODUCTS, f"takes at most {wgmma.MOST_PRODUCTS} layers")
    count = sum(len(one.adapters) for one in layers)
    require(count <= wgmma.MOST_ADAPTERS, f"takes at most {wgmma.MOST_ADAPTERS} adapters")
    biases = {None if one.bias is None else one.bias.dtype for one in layers}
    require(len(biases) == 1, "needs biases of one type, or none")
    require(all(y.dtype == dtype for y in out), "needs streams of the tokens' type")
    lowerings, lowered = [], {}
    for index, x in enumerate(tokens):
        own = [one for layer in layers if layer.source == index for one in layer.adapters]
        if own:
            lowering, shares = _lowering(plan, x, own, rotation, dtype)
            lowerings.append(lowering)
            lowered[index] = iter(shares)
    if lowerings:
        wgmma.launch(plan, lowerings, tile=LOWERING)
    products = []
    for index, (source, weight, bias, adapters, ending) in enumerate(layers):
        y = plan.reshape(out[index // 2 if gated else index], tokens[source].rows, weight.rows)
        shares = [next(lowered[source]) for _ in adapters]
        products.append(wgmma.Product(y, tokens[source], weight, bias, shares, ending))
    wgmma.launch(plan, products, finely=True, gated=gated)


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
    """Then a layer's own kernels do better, which read its weights as they are stored.

    But apart, an adapter costs more than they gain on int8.
    """
    rows = max(one.rows for one in tokens)
    if any(one.weight.encoding != "int8" for one in layers):
        return rows <= MANY
    return rows <= FEW_PLAIN and not any(one.adapters for one in layers)


def _outputs(
    plan: PlanBuilder,
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
    gated: bool = False,
) -> list[Tensor]:
    return [
        plan.empty(*ending.layout(weight.rows, dtype))
        if ending
        else plan.empty((tokens[source].rows, weight.rows), dtype)
        for source, weight, *_, ending in layers[:: 1 + gated]
    ]


def _sample(tokens: list[Matrix], layers: list[Layer], *rest: Any) -> tuple[Any, ...]:
    def cut(ending: Any) -> Any:
        items = ending and max(ROWS // ending[0].shape[1], 1)
        return replaced(ending, Tensor, lambda one: one[:items, :ROWS] if one.ndim > 1 else one)

    return *first_rows(tokens), [one._replace(ending=cut(one.ending)) for one in layers], *rest


joint_gemm = Op(
    "joint_gemm",
    reference,
    _outputs,
    Impl("wgmma", _together, _is_few),
    Impl("apart", _apart),
    Impl("apart_on_cpu", _apart, device="cpu"),
    sample=_sample,
    arithmetic=True,
)
