"""What queries and keys go through before attention: an RMSNorm, and a rotary embedding."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.arguments import expect
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.elementwise.residual import first_tokens
from narrowlab.ops.entry import Entry
from narrowlab.runtime.builder import PlanBuilder


def reference(x: Tensor, weight: Tensor, turns: Tensor, eps: float) -> Tensor:
    """RMSNorm each head of (B, S, H, D) `x`, then turn its neighbouring channels in pairs.

    `weight` is (D,), and `turns` is (B, S, D/2) complex64. All in fp32, rounded once at the end.
    """
    normed = functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    pairs = torch.view_as_complex(normed.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns.unsqueeze(2)).flatten(3).to(x.dtype)


def norm_rope(x: Tensor, weight: Tensor, turns: Tensor, eps: float) -> Tensor:
    return _entry(x, weight, turns.resolve_conj(), eps)  # a kernel would not see the flag


def _plan(plan: PlanBuilder, x: Tensor, weight: Tensor, turns: Tensor, eps: float) -> Tensor:
    batch, tokens, _, width = x.shape
    if width % 2:
        raise ValueError(f"a head's width must be even, not {width}")
    expect("weight", weight, (width,), weight.dtype)
    expect("turns", turns, (batch, tokens, width // 2), torch.complex64)
    return op.plan(plan, x, weight, turns, eps)


op = Op(
    "norm_rope",
    reference,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("triton", in_triton(f"{__package__}.triton_rope:norm_rope")),
    sample=first_tokens,
)
_entry = Entry("norm_rope", _plan, lambda x, *_: x.new_empty(x.shape))
