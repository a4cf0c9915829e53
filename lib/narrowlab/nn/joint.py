"""Quantized layers that run as one op, on what producers made, each with any low-rank adapters."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from narrowlab.formats.scaled import Scaled
from narrowlab.nn import function
from narrowlab.nn.linear import QuantLinear
from narrowlab.ops.arguments import FLOATS, expect
from narrowlab.ops.entry import Entry
from narrowlab.ops.quantize.activations import Activations, plan_matrix, rotation_of
from narrowlab.ops.scaled_gemm.endings import Residual, Rotary
from narrowlab.ops.scaled_gemm.joint import Adapter, Layer, joint_gemm
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.plan import replaced
from narrowlab.runtime.stand_in import StandIn

INPUT_FORMATS = ("int8", "rotated_int8")


class Bare(NamedTuple):
    """All that a layer computes, if its `input_format` is one of `INPUT_FORMATS`."""

    layer: QuantLinear
    adapters: Sequence[Adapter] = ()
    columns: tuple[int, int] | None = None  # the start and the end of those that are wanted


class Sizes(NamedTuple):
    """What an op needs to know of a `Bare`, beside its tensors."""

    source: int
    start: int
    end: int
    n: int
    weights: int  # how many tensors it has of each kind
    adapters: int

    @classmethod
    def each(cls, flat: list[int]) -> list["Sizes"]:
        count = len(cls._fields)
        return [cls(*flat[at : at + count]) for at in range(0, len(flat), count)]


def multiply(
    tokens: list[Activations],
    layers: list[tuple[int, Bare]],
    streams: Sequence[Tensor] = (),
    gains: Sequence[Tensor | None] = (),
    turns: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
) -> list[Tensor]:
    """Each layer's result for the tokens whose index it has. They differ only in their number.

    - With `streams`, a result is multiplied by any `gains` of its own, and added to its stream.
    - With `turns`, one that has `gains` goes through `norm_rope`. The results of two sources are
      then concatenated, in pairs, as the (B, S, D/2) `turns` are.
    - If the layers are `gated`, each two give one result, by SwiGLU.

    No layer is called, so its hooks are passed by. The arguments are spread out, since a compiled
    graph holds only flat lists.
    """
    weights, biases, matrices, strengths, specs = [], [], [], [], []
    sizes: list[int] = []
    for source, (layer, adapters, columns) in layers:
        tensors, n = layer.tensors, layer.out_features
        weights += [*tensors.values()]
        biases.append(layer.bias)
        start, end = columns or (0, n)
        sizes += [*Sizes(source, start, end, n, len(tensors), len(adapters))]  # a list, to compile
        specs.append(function.spec_of(layer.format, tensors))
        for down, up, strength in adapters:
            matrices += [down, up]
            strengths.append(float(strength))
    given = [x.codes for x in tokens], [x.scales for x in tokens], *tokens[0][3:]
    stored = weights, biases, matrices, strengths, "\n".join(specs)
    return _entry(*given, *stored, sizes, [*streams], [*gains], turns, float(eps), gated)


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
    gains: list[Tensor | None],
    turns: Tensor | None,
    eps: float,
    gated: bool,
) -> list[Tensor]:
    tokens = [Activations(*pair, None, made, dtype) for pair in zip(codes, scales, strict=True)]
    k, layers, stored = codes[0].shape[-1], [], iter(weights)
    given = map(Adapter, adapters[::2], adapters[1::2], strengths)
    described = zip(specs.split("\n"), biases, Sizes.each(sizes), strict=True)
    for index, (spec, bias, (source, start, end, n, held, count)) in enumerate(described):
        format, tensors = function.checked([*islice(stored, held)], spec, n, k)
        function.expect_input(tokens[source], format, tensors, (n, k))
        own = [_checked(one, n, k) for one in islice(given, count)]
        weight = cast(Scaled, format).codec.matrix(tensors, k)
        layer = Layer(source, weight, function.checked_bias(plan, bias, n, dtype), own)
        layer = layer if end - start == n else _columns(layer, start, end)
        if streams:
            shape = (*codes[source].shape[:-1], end - start)
            layer = layer._replace(ending=_residual(plan, streams[index], gains[index], shape))
        elif turns is not None and (norm := gains[index]) is not None:
            layer = layer._replace(ending=_rotary(turns, norm, eps, codes, layer))
        layers.append(layer)
    rows = [plan_matrix(plan, x) for x in tokens]
    fed = [one for one in layers if rows[one.source].rows]  # a prompt may be empty
    each = iter(joint_gemm.plan(plan, rows, fed, rotation_of(made, k), dtype, gated) if fed else ())
    results = [
        plan.reshape(next(each), *shape) if all(shape) else plan.empty(shape, kind)
        for shape, kind in _layouts(codes, dtype, sizes, streams, gated)
    ]
    return results if turns is None else _joined(plan.concatenate, results, len(codes))


def _checked(adapter: Adapter, n: int, k: int) -> Adapter:
    rank = adapter.down.shape[0]
    expect("an adapter's first matrix", adapter.down, (rank, k), *FLOATS)
    expect("an adapter's second matrix", adapter.up, (n, rank), *FLOATS)
    return adapter


def _columns(layer: Layer, start: int, end: int) -> Layer:
    weight, bias = replaced((layer.weight, layer.bias), StandIn, lambda one: one[start:end])
    adapters = [one._replace(up=one.up[start:end]) for one in layer.adapters]
    return Layer(layer.source, weight, bias, adapters)


def _residual(
    plan: PlanBuilder, x: Tensor, gate: Tensor | None, shape: tuple[int, ...]
) -> Residual:
    """With an item for each row of a gate that broadcasts against (B, S, N) `x`."""
    expect("the stream", x, shape, *FLOATS)
    batch, length, n = shape
    if gate is None or not x.numel():
        return Residual(x, None)
    expect("the gate", gate, None, *FLOATS)
    items, each = (batch, length) if gate.shape[1] == 1 else (batch * length, 1)
    gate = gate.expand(batch, length // each, n)
    return Residual(plan.reshape(x, items, each, n), plan.reshape(gate, items, 1, n))


def _rotary(turns: Tensor, gains: Tensor, eps: float, codes: list[Tensor], layer: Layer) -> Rotary:
    lengths, pairs = [one.shape[1] for one in codes], turns.shape[-1]
    expect("turns", turns, (codes[0].shape[0], sum(lengths), pairs), torch.complex64)
    expect("a head's weight", gains, (2 * pairs,), *FLOATS)
    if layer.weight.rows % (2 * pairs):
        raise ValueError(f"{layer.weight.rows} channels are not whole heads of {2 * pairs}")
    start = sum(lengths[: layer.source])
    return Rotary(turns[:, start : start + lengths[layer.source]], gains, eps)


def _layouts(
    codes: list[Tensor], dtype: torch.dtype, sizes: list[int], streams: list[Tensor], gated: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    firsts = Sizes.each(sizes)[:: 1 + gated]
    plain = [((*codes[one.source].shape[:-1], one.end - one.start), dtype) for one in firsts]
    return [(x.shape, x.dtype) for x in streams] or plain


def _joined(concatenate: Callable[..., Any], results: list[Tensor], sources: int) -> list[Tensor]:
    half = len(results) // 2
    return results if sources == 1 else [*map(concatenate, results[:half], results[half:])]


def _empty(codes: list[Tensor], _: Any, __: str, dtype: torch.dtype, *rest: Any) -> list[Tensor]:
    sizes, streams, _, turns, _, gated = rest[-6:]
    layouts = _layouts(codes, dtype, sizes, streams, gated)
    results = [codes[0].new_empty(shape, dtype=kind) for shape, kind in layouts]
    return (
        results if turns is None else _joined(lambda *two: torch.cat(two, 1), results, len(codes))
    )


_entry = Entry("joint_multiply", _plan, _empty, refuses_gradient=False)
