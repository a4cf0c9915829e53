"""What queries and keys go through before attention: an RMSNorm, and a rotary embedding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.arguments import expect
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.entry import Entry
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder


def reference(
    x: Tensor,
    weight: Tensor | None,
    turns: Tensor,
    eps: float,
    halves: bool = False,
    before: Tensor | None = None,
    before_weight: Tensor | None = None,
) -> Tensor:
    """RMSNorm (B, S, H, D) `x`, then turn its channels in pairs, in fp32 and rounded once.

    A pair is two neighbours or, with `halves`, one channel of each half. `weight` is (D,) for a
    norm of each head, (H·D,) for one of them all, or None. `turns` is (B, S, D/2) complex64.
    The tokens of `before` have a weight of their own, and come first in `turns` and the result.
    """
    normed = _normed(x, weight, eps)
    if before is not None:
        normed = torch.cat([_normed(before, before_weight, eps), normed], 1)
    pairs = normed.unflatten(-1, (2, -1)).mT if halves else normed.unflatten(-1, (-1, 2))
    turned = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turns.unsqueeze(2))
    return (turned.mT if halves else turned).flatten(3).to(x.dtype)


def _normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x.float()
    gains = weight.float().view(-1, x.shape[-1]).squeeze(0)
    return functional.rms_norm(x.float(), gains.shape, gains, eps)


def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    turns: Tensor,
    eps: float,
    halves: bool = False,
    before: Tensor | None = None,
    before_weight: Tensor | None = None,
) -> Tensor:
    turns = turns.resolve_conj()  # a kernel would not see the flag
    return _entry(x, weight, turns, eps, halves, before, before_weight)


def _plan(
    plan: PlanBuilder,
    x: Tensor,
    weight: Tensor | None,
    turns: Tensor,
    eps: float,
    halves: bool,
    before: Tensor | None,
    before_weight: Tensor | None,
) -> Tensor:
    batch, tokens, heads, width = x.shape
    if width % 2:
        raise ValueError(f"a head's width must be even, not {width}")
    if before is not None:
        expect("before", before, (batch, before.shape[1], heads, width), before.dtype)
        tokens += before.shape[1]
    for name, one in ("weight", weight), ("before_weight", before_weight):
        if one is not None and one.shape != (heads * width,):
            expect(name, one, (width,), one.dtype)
    expect("turns", turns, (batch, tokens, width // 2), torch.complex64)
    return op.plan(plan, x, weight, turns, eps, halves, before, before_weight)


def _sample(x: Tensor, weight: Tensor | None, turns: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The first item, with all its tokens that come before those of `x`."""
    rest = tuple(one[:1] if getattr(one, "ndim", 0) > 1 else one for one in rest)
    return x[:1, :ROWS], weight, turns[:1, : turns.shape[1] - x.shape[1] + ROWS], *rest


op = Op(
    "norm_rope",
    reference,
    lambda plan, x, _, turns, *rest: plan.empty((*turns.shape[:2], *x.shape[2:]), x.dtype),
    Impl("triton", in_triton(f"{__package__}.triton_rope:norm_rope")),
    sample=_sample,
)
_entry = Entry(
    "norm_rope", _plan, lambda x, _, turns, *rest: x.new_empty((*turns.shape[:2], *x.shape[2:]))
)
