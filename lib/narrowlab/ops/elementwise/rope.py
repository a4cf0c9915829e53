"""What queries and keys go through before attention: an RMSNorm, and a rotary embedding."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.arguments import expect
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.elementwise.residual import first_tokens
from narrowlab.ops.entry import Entry
from narrowlab.runtime.builder import PlanBuilder


def reference(
    x: Tensor, weight: Tensor | None, turns: Tensor, eps: float, halves: bool = False
) -> Tensor:
    """RMSNorm each head of (B, S, H, D) `x`, then turn its channels in pairs.

    A pair is two neighbours or, with `halves`, one channel of each half. `weight` is (D,), or None
    for no norm, and `turns` is (B, S, D/2) complex64. All in fp32, rounded once at the end.
    """
    normed = x.float()
    if weight is not None:
        normed = functional.rms_norm(normed, x.shape[-1:], weight.float(), eps)
    pairs = normed.unflatten(-1, (2, -1)).mT if halves else normed.unflatten(-1, (-1, 2))
    turned = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turns.unsqueeze(2))
    return (turned.mT if halves else turned).flatten(3).to(x.dtype)


def norm_rope(
    x: Tensor, weight: Tensor | None, turns: Tensor, eps: float, halves: bool = False
) -> Tensor:
    return _entry(x, weight, turns.resolve_conj(), eps, halves)  # a kernel would not see the flag


def _plan(
    plan: PlanBuilder, x: Tensor, weight: Tensor | None, turns: Tensor, eps: float, halves: bool
) -> Tensor:
    batch, tokens, _, width = x.shape
    if width % 2:
        raise ValueError(f"a head's width must be even, not {width}")
    if weight is not None:
        expect("weight", weight, (width,), weight.dtype)
    expect("turns", turns, (batch, tokens, width // 2), torch.complex64)
    return op.plan(plan, x, weight, turns, eps, halves)


op = Op(
    "norm_rope",
    reference,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("triton", in_triton(f"{__package__}.triton_rope:norm_rope")),
    sample=first_tokens,
)
_entry = Entry("norm_rope", _plan, lambda x, *_: x.new_empty(x.shape))
