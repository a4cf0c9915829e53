"""Several layers' products of int8 tokens, each with any low-rank adapters and a residual.

An adapter's first matrix is quantized as tokens are, on each call. So the tokens need no 16-bit
copy, and nothing is kept that a change to the adapter could leave stale.
"""

from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.decoding import MANY
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.elementwise import residual
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import cuda as quantizer
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm, wgmma
from narrowlab.ops.scaled_gemm.wgmma import Residual
from narrowlab.ops.self_check import ROWS, first_rows
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.plan import replaced
from narrowlab.runtime.stand_in import StandIn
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
    onto: Residual | None = None


def reference(
    tokens: list[Matrix], layers: list[Layer], rotation: int, dtype: torch.dtype
) -> list[Tensor]:
    """Each layer's result, rounded before and after a residual. Tokens have this `rotation`."""
    results = []
    for source, weight, bias, adapters, onto in layers:
        y = scaled_gemm.reference(tokens[source], weight, bias, torch.float32)
        for down, up, strength in adapters:
            codes = quantize_tokens.reference(down.to(dtype), "int8", rotation)
            lowered = scaled_gemm.reference(tokens[source], codes, None, dtype) * strength
            y.addmm_(lowered.float(), up.to(dtype).float().T)
        y = y.to(dtype)
        if onto:
            branch = y.flatten()[: onto.x.numel()].view(onto.x.shape)  # a sample has whole items
            y = residual.reference(onto.x, branch, None, onto.gate, 0.0)
        results.append(y)
    return results


def _apart(
    plan: PlanBuilder,
    out: list[Tensor],
    tokens: list[Matrix],
    layers: list[Layer],
    rotation: int,
    dtype: torch.dtype,
) -> None:
    for result, (source, weight, bias, adapters, onto) in zip(out, layers, strict=True):
        y = plan.empty((tokens[source].rows, weight.rows), dtype) if onto else result
        # A product may read its weights while a quantizer runs, so the layer's own comes next.
        downs = [
            quantize_tokens.plan(plan, plan.cast(one.down, dtype), "int8", rotation)
            for one in adapters
        ]
        scaled_gemm.plan(plan, tokens[source], weight, bias, dtype, out=y)
        for down, (_, up, strength) in zip(downs, adapters, strict=True):
            lowered = scaled_gemm.plan(plan, tokens[source], down, None, dtype)
            plan.call(_add_product, y, lowered, up, strength)
        if onto:
            x, gate = onto
            gate = None if gate is None else gate.expand(x.shape)
            residual.op.plan(plan, x, y.view(x.shape), None, gate, 0.0, out=result)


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
    kinds = {replaced((one.bias, one.onto), StandIn, attrgetter("dtype")) for one in layers}
    require(len(kinds) == 1, "needs biases, streams and gates of one type each, or none")
    require(out[0].dtype == dtype, "needs streams of the tokens' type")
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
    for y, (source, weight, bias, adapters, onto) in zip(out, layers, strict=True):
        shares = [next(lowered[source]) for _ in adapters]
        products.append(wgmma.Product(plan.rows(y), tokens[source], weight, bias, shares, onto))
    wgmma.launch(plan, products, finely=True)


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


def _outputs(
    plan: PlanBuilder, tokens: list[Matrix], layers: list[Layer], _: int, dtype: torch.dtype
) -> list[Tensor]:
    return [
        plan.empty(onto.x.shape, onto.x.dtype)
        if onto
        else plan.empty((tokens[source].rows, weight.rows), dtype)
        for source, weight, *_, onto in layers
    ]


def _sample(tokens: list[Matrix], layers: list[Layer], *rest: Any) -> tuple[Any, ...]:
    def cut(onto: Any) -> Any:
        items = onto and max(ROWS // onto.x.shape[1], 1)
        return replaced(onto, Tensor, lambda one: one[:items, :ROWS])

    return *first_rows(tokens), [one._replace(onto=cut(one.onto)) for one in layers], *rest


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
