"""Calibrating stacked experts: each expert by itself, on the tokens that are routed to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.convert.calibration.moments import Moments
from narrowlab.convert.calibration.rounding import round_layers
from narrowlab.convert.calibration.samples import Sample
from narrowlab.convert.planning import Step
from narrowlab.formats.base import Format, Tensors
from narrowlab.nn.quantized import encode
from narrowlab.nn.rows import join_rows, row_keys, take_rows
from narrowlab.nn.stacks import STACKS, gate_of, layer_at
from narrowlab.ops.experts.reference import routes


class Lesson(NamedTuple):
    """One call of the experts in the quantized model, and its tokens in the dense one."""

    x: Tensor
    chosen: Tensor
    dense_x: Tensor

    @classmethod
    def of(cls, ours: Sample, dense: Sample | None) -> Self:
        assert ours.chosen is not None
        return cls(
            ours.x, ours.chosen, (dense if dense and dense.x.shape == ours.x.shape else ours).x
        )


class Rounder:
    """One stack's codes. They are the nearest, but for the experts that `solve` is asked for."""

    def __init__(self, step: Step, format: Format, weight: Tensor) -> None:
        self.label, self.format, self.weight = step.label, format, weight
        self.shape = format.padded((weight.shape[1], weight.shape[2]))
        self.by_row = row_keys(format, self.shape[1])
        nearest = encode(format, weight.flatten(0, 1), sliced=True)
        rows = torch.arange(total := len(weight) * self.shape[0], device=weight.device)
        self.parts = [
            take_rows(format, nearest, self.by_row, total, ids) for ids in rows.chunk(len(weight))
        ]

    def solve(self, expert: int, x: Tensor, dense_x: Tensor) -> Tensor:
        """Returns what the expert's new codes decode to."""
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(self.weight[expert], requires_grad=False)
        moments = Moments([layer], 1)
        moments.add(Sample(x, x), Sample(dense_x, dense_x))
        moments.expect_finite(self.label)
        aims, hessian = moments.conclude()
        # NVFP4's scale serves the whole stack.
        units = [self.parts[expert]["scales"]] if "scales" not in self.by_row else None
        (self.parts[expert],) = round_layers(self.format, aims, [False], hessian, units)
        return self.format.dequantize(self.parts[expert], self.shape)[:, : x.shape[1]]


def solve(
    experts: Any, steps: list[Step], lessons: list[Lesson]
) -> Iterator[tuple[Step, Tensors, int]]:
    """Each step's tensors, and how many of its experts had no token."""
    x, chosen, dense_x = (torch.cat(parts) for parts in zip(*lessons, strict=True))
    by_key = {str(step.module.key): step for step in steps}
    gate: Any = gate_of(experts)
    rounders = {
        key: Rounder(step, step.format, _weight(experts, key))
        for key, step in by_key.items()
        if step.format
    }
    (up, down), weights = map(rounders.get, STACKS), _weight(experts, STACKS[0])
    idle = len(weights)
    for expert, rows in routes(chosen, len(weights)):
        inputs, weight = (x[rows].float(), dense_x[rows].float()), weights[expert].float()
        rounded = up.solve(expert, *inputs) if up else weight
        if down:
            bias = experts.gate_up_proj_bias[expert].float() if experts.has_bias else None
            pairs = zip(inputs, (rounded, weight), strict=True)
            down.solve(expert, *(gate(functional.linear(*pair, bias)) for pair in pairs))
        idle -= 1
    for key, one in rounders.items():
        yield by_key[key], join_rows(one.format, one.parts, one.by_row, one.shape), idle


def _weight(experts: Any, key: str) -> Tensor:
    """(experts, N, K), even of a stack that was quantized earlier."""
    stack: Any = layer_at(experts, key)
    return stack.by_expert
