"""Products with what follows them, which is part of the same op if their layers are bare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.integrations.fusion.diffusion.projecting import Feed, as_one, parted, project
from narrowlab.nn import joint
from narrowlab.ops.elementwise.residual import gated_residual
from narrowlab.ops.elementwise.rope import norm_rope
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import target_of

# Rotary angles as complex numbers, or as cosines and sines that are each given twice.
Table = Tensor | tuple[Tensor, Tensor] | None


class Hidden(NamedTuple):
    """A feed-forward's values, for GELU or with `up` for SwiGLU, unless that `is_done`."""

    x: Tensor
    up: Tensor | None = None
    is_done: bool = False


def sums(
    feeds: Sequence[Feed], streams: Sequence[Tensor], gates: Sequence[Tensor | None]
) -> list[Tensor]:
    """x + gate·y, for the y of each feed's single layer."""
    if given := as_one(feeds):
        return joint.multiply(*given, streams, gates)
    terms = zip(project(*feeds), streams, gates, strict=True)
    return [gated_residual(x, y, None, gate, 0.0) for (y,), x, gate in terms]


def hidden(feeds: Sequence[Feed]) -> list[Hidden]:
    """Of each feed's one layer for GELU, or its two for SwiGLU."""
    given = len(feeds[0].layers) == 2 and as_one(feeds)
    if given and _gates_in_place(feeds[0].tokens.device):
        return [Hidden(x, None, True) for x in joint.multiply(*given, gated=True)]
    return [Hidden(*one) for one in project(*feeds)]  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _gates_in_place(device: torch.device) -> bool:
    """On other GPUs SwiGLU would be a pass of its own, where the next producer does it for free."""
    return device.type != "cuda" or target_of(device).capability == HOPPER


def attention_inputs(own: Any, feeds: Sequence[Feed], table: Table) -> list[Tensor]:
    """Q, K and V as (B, S, heads, channels), of an image or of a prompt and then an image."""
    feeds, norms = [parted(one, (1, 1, 1)) for one in feeds], [(own.norm_q, own.norm_k)]
    if len(feeds) == 2:
        norms.insert(0, (own.norm_added_q, own.norm_added_k))
    batch, given = feeds[0].tokens.shape[0], as_one(feeds)
    turns = None if table is None else _turns(table, batch)
    # Several items of two streams follow each other only if `norm_rope` writes them so.
    if given and turns is not None and 1 in (batch, len(feeds)) and _are_alike(norms, turns):
        gains = [one for q, k in norms for one in (q.weight, k.weight, None)]
        made = joint.multiply(*given, (), gains, turns, own.norm_q.eps)
        return [x.view(batch, x.shape[1], own.heads, -1) for x in made]
    *text, q, k, v = [x.unflatten(-1, (own.heads, -1)) for one in project(*feeds) for x in one]
    del feeds, given
    v = torch.cat([text[2], v], 1) if text else v
    if turns is None:
        turns = _turns(v.new_ones(v.shape[1], v.shape[3] // 2, dtype=torch.complex64), batch)
    for_q, for_k = ((text[0], own.norm_added_q), (text[1], own.norm_added_k)) if text else ((), ())
    q = _turned(q, own.norm_q, turns, *for_q)
    k = _turned(k, own.norm_k, turns, *for_k)
    return [q, k, v]


def _are_alike(norms: list[tuple[Any, Any]], turns: Tensor) -> bool:
    """Whether they are all there, each over one head, and with one eps."""
    every, head = [one for pair in norms for one in pair], (2 * turns.shape[-1],)
    if any(one is None for one in every):
        return False
    return all(one.eps == every[0].eps and one.weight.shape == head for one in every)


def _turned(
    x: Tensor, norm: Any, turns: Tensor, text: Tensor | None = None, text_norm: Any = None
) -> Tensor:
    """Queries or keys, after those of any `text`."""
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    return norm_rope(x, weight, turns, eps, False, text, text_norm and text_norm.weight)


def _turns(table: Any, batch: int) -> Tensor:
    """(B, S, channels/2) complex numbers."""
    if not isinstance(table, Tensor):
        cos, sin = (one.flatten(0, -2).float() for one in table)
        table = torch.complex(cos[:, ::2], sin[:, 1::2])
    return table.resolve_conj().expand(batch, -1, -1)
