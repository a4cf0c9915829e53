"""Blocks in which a prompt and an image attend together, the prompt first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from narrowlab.integrations.fusion.diffusion import branches
from narrowlab.integrations.fusion.diffusion.branches import (
    Table,
    Terms,
    added,
    normed,
    parted,
    turned,
)
from narrowlab.integrations.fusion.diffusion.projecting import (
    Feed,
    Layers,
    concatenated,
    project,
    project_onto,
)
from narrowlab.ops.scaled_gemm.wgmma import Residual

Options = dict[str, Any] | None  # a pipeline's `joint_attention_kwargs`


class Stream(NamedTuple):
    """The prompt or the image in a dual block, with its own modules."""

    x: Tensor
    terms: Sequence[Terms]  # of attention and of the feed-forward
    norms: Sequence[nn.Module]  # likewise
    qkv: Layers
    up: nn.Module
    down: nn.Module
    ways: int = 1  # that `up` has side by side: two for SwiGLU, and one for GELU


def dual(
    attention: Any, text: Stream, image: Stream, table: Table, options: Options
) -> tuple[Tensor, Tensor]:
    """The streams share each launch of a product, so that a short prompt fills the card too."""
    streams = _added((text, image), _attended(attention, text, image, table, options), 0)
    hidden = project(*[normed([one.up], one.x, one.norms[1], one.terms[1]) for one in streams])
    feeds = [branches.activated(one.down, parted(hidden.pop(0), one.ways)) for one in streams]
    text, image = _added(streams, feeds, 1)
    return branches.clipped(text.x), branches.clipped(image.x)


def _attended(own: Any, text: Stream, image: Stream, table: Table, options: Options) -> list[Feed]:
    feeds = (normed(one.qkv, one.x, one.norms[0], one.terms[0]) for one in (text, image))
    made = project(*feeds, adjoin=True)
    (text_q, text_k, text_v), (q, k, v) = (parted(one, 3) for one in made)
    del made
    turns = branches.turns_of(table, v, own.heads, text.x.shape[1])
    q = turned(q, own.norm_q, turns, text_q, own.norm_added_q)
    k = turned(k, own.norm_k, turns, text_k, own.norm_added_k)
    v = concatenated(text_v, v)
    mixed = branches.attend(own, q, k, v, _mask(options)).tensor_split([text.x.shape[1]], 1)
    del q, k, v, text_v
    layers = own.to_add_out, own.to_out[0]
    return [branches.plain([layer], x) for layer, x in zip(layers, mixed, strict=True)]


def _added(streams: Sequence[Stream], feeds: list[Feed], branch: int) -> list[Stream]:
    sums = project_onto(feeds, [Residual(one.x, one.terms[branch].gate) for one in streams])
    return [Stream(x, *one[1:]) for x, one in zip(sums, streams, strict=True)]


def single(
    own: Any,
    x: Tensor,
    terms: Terms,
    projected: list[Tensor],
    down: nn.Module,
    table: Table,
    options: Options,
) -> Tensor:
    """From Q, K, V and the feed-forward's hidden values on, which it takes out of `projected`."""
    turns = branches.turns_of(table, projected[0], own.heads)
    q, k = (turned(projected.pop(0), norm, turns) for norm in (own.norm_q, own.norm_k))
    mixed = branches.attend(own, q, k, projected.pop(0), _mask(options))
    del q, k
    tokens = branches.activated(down, projected, mixed)
    projected.clear()
    return branches.clipped(added(x, tokens, terms))


def _mask(options: Options) -> Tensor | None:
    return (options or {}).get("attention_mask")
