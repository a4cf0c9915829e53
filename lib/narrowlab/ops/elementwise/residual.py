"""The end of a branch: normalize it if need be, gate it, and add it to the stream."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from narrowlab.ops.arguments import expect
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.ops.entry import Entry
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder


def reference(
    x: Tensor, branch: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float
) -> Tensor:
    """x + gate·RMSNorm(branch)·weight, in fp32, rounded once to the dtype of (B, S, D) `x`.

    With no `weight` there is no norm.
    """
    normed = branch.float()
    if weight is not None:
        normed = functional.rms_norm(normed, x.shape[-1:], weight.float(), eps)
    return (x + (normed if gate is None else gate * normed)).to(x.dtype)


def first_tokens(*arguments: Any) -> tuple[Any, ...]:
    return tuple(one[:1, :ROWS] if getattr(one, "ndim", 0) > 1 else one for one in arguments)


def _plan(
    plan: PlanBuilder,
    x: Tensor,
    branch: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> Tensor:
    """`gate` broadcasts against `x`."""
    if x.ndim != 3 or branch.shape != x.shape:
        found = f"{tuple(x.shape)} and {tuple(branch.shape)}"
        raise ValueError(f"the stream and its branch must be (B, S, D), not {found}")
    if weight is not None:
        expect("weight", weight, x.shape[2:], weight.dtype)
    return op.plan(plan, x, branch, weight, None if gate is None else gate.expand(x.shape), eps)


op = Op(
    "gated_residual",
    reference,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("triton", in_triton(f"{__package__}.triton_residual:gated_residual")),
    sample=first_tokens,
)
gated_residual = Entry("gated_residual", _plan, lambda x, *_: x.new_empty(x.shape))
