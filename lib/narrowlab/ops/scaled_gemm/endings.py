"""What may follow a product, inside its kernel (`csrc/int8_endings.cuh`) or as an op of its own.

Either way it takes the product as it was rounded, so the two agree.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Op, require
from narrowlab.ops.elementwise import residual, rope
from narrowlab.runtime.builder import PlanBuilder


class Kind(NamedTuple):
    """All of an ending that its kernel is compiled for."""

    name: str
    fields: str = ""  # for each product
    columns: int = 1  # of which a tile must have a multiple
    gains: torch.dtype | None = None
    head: int = 0


NOTHING, SWIGLU = Kind("NOTHING"), Kind("SWIGLU", columns=128)


class Residual(NamedTuple):
    """x + gate·y."""

    x: Tensor  # (items, M / items, N)
    gate: Tensor | None  # (items, 1, N)

    def layout(self, n: int, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
        return self.x.shape, self.x.dtype

    def as_op(self, y: Tensor) -> tuple[Op, *tuple[Any, ...]]:
        gate = None if self.gate is None else self.gate.expand(y.shape)
        return residual.op, self.x, y, None, gate, 0.0

    def in_kernel(self, plan: PlanBuilder) -> tuple[Kind, *tuple[Any, ...]]:
        """A gate's rows are read where they lie, if they can be."""
        gate: Any = self.gate
        kind = Kind("RESIDUAL", "PPII", gains=None if gate is None else gate.dtype)
        if gate is None:
            return kind, self.x, None, 0, 1
        step = gate.stride()[0] if gate.shape[0] > 1 else 0
        if not gate[0].is_dense or step % 8 or step >= 2**30:
            gate, step = plan.dense(gate), gate.shape[2]
        return kind, self.x, gate[0], step * gate.itemsize, self.x.shape[1]


class Rotary(NamedTuple):
    """An RMSNorm of each head of y, and a rotary embedding of neighbouring channels."""

    turns: Tensor  # (B, S, D/2) complex64
    gains: Tensor  # (D,)
    eps: float

    def layout(self, n: int, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
        width = self.gains.shape[0]
        return (*self.turns.shape[:2], n // width, width), dtype

    def as_op(self, y: Tensor) -> tuple[Op, *tuple[Any, ...]]:
        return rope.op, y, self.gains, self.turns, self.eps

    def in_kernel(self, plan: PlanBuilder) -> tuple[Kind, *tuple[Any, ...]]:
        turns, gains, eps = self
        require(gains.shape[0] in (64, 128), "turns only heads of 64 or 128 channels")
        table = turns if turns.stride()[0] else turns[:1]
        kind = Kind("ROTARY", "PPIf", 128, gains.dtype, gains.shape[0])
        return kind, table, gains, table.shape[0] * table.shape[1], eps


def kernel_fields(
    plan: PlanBuilder, endings: list[Residual | Rotary | None], gated: bool
) -> tuple[Kind, list[Any]]:
    """Among rotary products there may be some with no ending, such as the values'."""
    if not any(endings):
        return SWIGLU if gated else NOTHING, []
    given = [one and one.in_kernel(plan) for one in endings]
    kind, *others = {one[0] for one in given if one}
    require(not others and (all(given) or kind.head), "needs endings of one kind")
    return kind, [field for one in given for field in (one[1:] if one else (None, None, 1, 0))]
