"""Quantized layers that run as one op, on what producers made, each with any low-rank adapters."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from narrowlab.formats.scaled import Scaled
from narrowlab.nn import function
from narrowlab.nn.linear import QuantLinear
from narrowlab.ops.arguments import FLOATS, expect
from narrowlab.ops.entry import Entry, is_recorded
from narrowlab.ops.quantize.activations import Activations, plan_matrix, rotation_of
from narrowlab.ops.scaled_gemm.joint import Adapter, Layer, joint_gemm
from narrowlab.ops.scaled_gemm.wgmma import Residual
from narrowlab.runtime.builder import PlanBuilder

INPUT_FORMATS = ("int8", "rotated_int8")


class Bare(NamedTuple):
    """All that a layer computes, if its `input_format` is one of `INPUT_FORMATS`."""

    layer: QuantLinear
    adapters: Sequence[Adapter] = ()


def multiply(
    tokens: list[Activations],
    layers: list[tuple[int, Bare]],
    onto: Sequence[Residual] = (),
    adjoin: bool = False,
) -> list[Tensor]:
    """Each layer's result for the tokens whose index it has. They differ only in their number.

    With `onto`, each is gated and added to its stream. With `adjoin`, the last results of two
    sources are made side by side where they can be. No layer is called, so its hooks are passed by.
    The arguments are spread out, since a compiled graph holds only flat lists.
    """
    weights, biases, matrices, strengths, sizes, specs = [], [], [], [], [], []
    for source, (layer, adapters) in layers:
        tensors = layer.tensors
        weights += [*tensors.values()]
        biases.append(layer.bias)
        sizes += [source, layer.out_features, len(tensors), len(adapters)]
        specs.append(function.spec_of(layer.format, tensors))
        for down, up, strength in adapters:
            matrices += [down, up]
            strengths.append(float(strength))
    given = [x.codes for x in tokens], [x.scales for x in tokens], *tokens[0][3:]
    ends = [one.x for one in onto], [one.gate for one in onto], adjoin and not is_recorded()
    return _entry(*given, weights, biases, matrices, strengths, "\n".join(specs), sizes, *ends)


def _plan(
    plan: PlanBuilder,
    codes: list[Tensor],
    scales: list[Tensor],
    made: str,
    dtype: torch.dtype,
    weights: list[Tensor],
    biases: list[Tensor | None],
    adapters: list[Tensor],
    strengths: list[float],
    specs: str,
    sizes: list[int],
    streams: list[Tensor],
    gates: list[Tensor | None],
    adjoin: bool,
) -> list[Tensor]:
    tokens = [Activations(*pair, None, made, dtype) for pair in zip(codes, scales, strict=True)]
    k, layers, stored = codes[0].shape[-1], [], iter(weights)
    given = map(Adapter, adapters[::2], adapters[1::2], strengths)
    for index, (spec, bias) in enumerate(zip(specs.split("\n"), biases, strict=True)):
        source, n, held, count = sizes[4 * index : 4 * index + 4]
        format, tensors = function.checked([*islice(stored, held)], spec, n, k)
        function.expect_input(tokens[source], format, tensors, (n, k))
        own = [_checked(one, n, k) for one in islice(given, count)]
        weight = cast(Scaled, format).codec.matrix(tensors, k)
        bias, shape = function.checked_bias(plan, bias, n, dtype), (*codes[source].shape[:-1], n)
        onto = _by_gate(plan, streams[index], gates[index], shape) if streams else None
        layers.append(Layer(source, weight, bias, own, onto))
    rows = [plan_matrix(plan, x) for x in tokens]
    fed = [one for one in layers if rows[one.source].rows]  # a prompt may be empty
    each = iter(joint_gemm.plan(plan, rows, fed, rotation_of(made, k), dtype) if fed else ())
    results = []
    for source, weight, *_, onto in layers:
        shape, kind = (*codes[source].shape[:-1], weight.rows), onto.x.dtype if onto else dtype
        results.append(plan.reshape(next(each), *shape) if all(shape) else plan.empty(shape, kind))
    if adjoin and len(tokens) == 2:
        last = sizes[::4].count(0) - 1
        results[last], results[-1] = plan.adjoin(results[last], results[-1])
    return results


def _by_gate(plan: PlanBuilder, x: Tensor, gate: Tensor | None, shape: tuple[int, ...]) -> Residual:
    """With an item for each row of a gate that broadcasts against (B, S, N) `x`."""
    expect("the stream", x, shape, *FLOATS)
    batch, length, n = shape
    if gate is None or not x.numel():
        return Residual(x, None)
    items, each = (batch, length) if gate.shape[1] == 1 else (batch * length, 1)
    gate = gate.expand(batch, length // each, n)
    return Residual(plan.reshape(x, items, each, n), plan.reshape(gate, items, 1, n))


def _checked(adapter: Adapter, n: int, k: int) -> Adapter:
    rank = adapter.down.shape[0]
    expect("an adapter's first matrix", adapter.down, (rank, k), *FLOATS)
    expect("an adapter's second matrix", adapter.up, (n, rank), *FLOATS)
    return adapter


def _empty(codes: list[Tensor], _: Any, __: str, dtype: torch.dtype, *rest: Any) -> list[Tensor]:
    sizes, streams = rest[-4:-2]
    if streams:
        return [x.new_empty(x.shape) for x in streams]
    return [
        codes[source].new_empty((*codes[source].shape[:-1], n), dtype=dtype)
        for source, n in zip(sizes[::4], sizes[1::4], strict=True)
    ]


_entry = Entry("joint_multiply", _plan, _empty, refuses_gradient=False)
