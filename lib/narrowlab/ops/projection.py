"""Tokens through an RMSNorm and one or more weights, then an activation or a residual.

Its kernels are links of a chain (`csrc/weight_only_chain.cuh`), and read the weights and the gains
while the launch before them runs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops import weight_only
from narrowlab.ops.arguments import FLOATS, expect, expect_rows
from narrowlab.ops.decoding import MANY, Chain, Coded, Decoder, Product, streamed, tiled
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.entry import Entry
from narrowlab.ops.quantize import cuda as producers
from narrowlab.ops.quantize.spec import Operands, Spec
from narrowlab.ops.self_check import ROWS
from narrowlab.ops.weight_only.public import checked
from narrowlab.ops.weight_only.reference import GATED, PackedWeight, activate, dequantize
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

Layers = Sequence[tuple[PackedWeight | Tensor, Tensor | None]]  # each a weight and its bias
MOST_STREAMED = 16
MOST_NORMED = 4  # tokens. Beyond them, every block's own pass over x costs more than a launch


class Around(NamedTuple):
    """What comes before the products, and after."""

    gains: Tensor | None = None  # of an RMSNorm; without them there is none
    eps: float = 0.0
    activation: str | None = None  # a gated one, which makes one result of a gate and an up layer
    residual: Tensor | None = None  # which is added to the only result


def reference(x: Tensor, layers: Layers, around: Around) -> list[Tensor]:
    """RMSNorm(x)·Wᵀ + bias for each layer, in fp32, rounded once to the dtype of (M, K) `x`."""
    (gains, eps, activation, residual), tokens, results = around, x.float(), []
    if gains is not None:
        tokens = functional.rms_norm(tokens, gains.shape, gains.float(), eps)
    for weight, bias in layers:
        values = dequantize(weight, torch.float32) if isinstance(weight, PackedWeight) else weight
        results.append(tokens @ values.float().T + (0 if bias is None else bias))
    if activation:
        results = [activate(torch.cat(results, 1), activation)]
    return [(y if residual is None else y + residual).to(x.dtype) for y in results]


def fastest(target: Target, m: int, layers: Layers) -> str | None:
    """The implementation for `m` tokens. None where cuBLAS, or no GPU, is to multiply."""
    if target.kind != "cuda":
        return None
    if m <= MOST_STREAMED:
        return "mma"
    are_narrow = all(isinstance(weight, PackedWeight) for weight, _ in layers)
    return "tiled" if are_narrow and (m <= MANY or target.capability == HOPPER) else None


def _empty(plan: PlanBuilder, x: Tensor, layers: Layers, around: Around) -> list[Tensor]:
    given = layers[:1] if around.activation else layers
    return [plan.empty((x.shape[0], weight.shape[0]), x.dtype) for weight, _ in given]


def _sample(x: Tensor, layers: Layers, around: Around) -> tuple[Any, ...]:
    residual = None if around.residual is None else around.residual[:ROWS]
    return x[:ROWS], layers, around._replace(residual=residual)


def product(plan: PlanBuilder, y: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> Product:
    if isinstance(weight, PackedWeight):
        return weight_only.cuda.product(plan, y, x, weight, bias)
    return Product(y, x, Coded(Decoder("dense", 16, weight.shape[1]), weight), bias)


def _chained(
    kernel: Callable[[PlanBuilder, Product], None],
    plan: PlanBuilder,
    out: list[Tensor],
    x: Tensor,
    layers: Layers,
    around: Around,
) -> None:
    gains, eps, activation, residual = around
    # The kernel rounds x·gains before it divides, which is too far for the range of fp16.
    has_norm = kernel is streamed and x.shape[0] <= MOST_NORMED and x.dtype == torch.bfloat16
    if gains is not None and not has_norm:
        normed, spec = plan.empty(x.shape, x.dtype), Spec("rms", eps, None, 1, None, x.dtype)
        producers.produce(plan, [normed], x, Operands(weight=gains), spec, leads=True)
        x, gains = normed, None
    parts = [product(plan, out[i % len(out)], x, *layer) for i, layer in enumerate(layers)]
    are_alike = len({(part.weight.decoder, part.bias is None) for part in parts}) == 1
    require(are_alike or not activation, "needs gate and up in one format")
    if kernel is tiled:
        require(all(part.weight.decoder.bits < 16 for part in parts), "needs narrow weights")
        require(residual is None or residual.shape[1] % 4 == 0, "needs N divisible by 4")
    is_joined = are_alike and (activation or kernel is streamed)
    for first, *others in [parts] if is_joined else [[part] for part in parts]:
        chain = Chain(tuple(others), plan.cast(gains, x.dtype), residual, eps)
        kernel(plan, first._replace(activation=activation, chain=chain))


def _plan(plan: PlanBuilder, x: Tensor, layers: Layers, around: Around, impl: str) -> list[Tensor]:
    (m, k), widths = x.shape, [weight.shape[0] for weight, _ in layers]
    for (weight, bias), n in zip(layers, widths, strict=True):
        if isinstance(weight, PackedWeight):
            expect_rows("this weight", x, checked(*weight).shape[1])
        else:
            expect("weight", weight, (n, k), x.dtype)
        if bias is not None:
            expect("bias", bias, (n,), *FLOATS)
    gains, _, activation, residual = around
    if gains is not None:
        expect("gains", gains, (k,), *FLOATS)
    if activation and (activation not in GATED or widths != 2 * widths[:1]):
        raise ValueError(f"{activation} must be gated, and needs two layers of one width")
    if residual is not None:
        expect("residual", residual, (m, *widths), x.dtype)
    layers = [(weight, plan.cast(bias, x.dtype)) for weight, bias in layers]
    return op.plan(plan, x, layers, around, impl=impl)


op = Op(
    "projection",
    reference,
    _empty,
    Impl("mma", partial(_chained, streamed)),
    Impl("tiled", partial(_chained, tiled)),
    sample=_sample,
)
project = Entry("projection", _plan)
