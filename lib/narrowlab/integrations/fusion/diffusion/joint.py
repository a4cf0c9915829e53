"""Blocks in which a prompt and an image attend together, the prompt first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowlab.integrations.fusion.diffusion import branches
from narrowlab.integrations.fusion.diffusion.branches import Terms, activated, added, normed
from narrowlab.integrations.fusion.diffusion.endings import Table, attention_inputs, hidden, sums
from narrowlab.integrations.fusion.diffusion.projecting import Feed, Layers, parted
from narrowlab.ops.entry import is_recorded
from narrowlab.runtime.launcher import has_memory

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
    feeds = [normed([one.up], one.x, one.norms[1], one.terms[1]) for one in streams]
    made = hidden([parted(one, [1] * image.ways) for one in feeds])
    feeds.clear()
    text, image = _added(streams, [activated(one.down, made.pop(0)) for one in streams], 1)
    return branches.clipped(text.x), branches.clipped(image.x)


def _attended(own: Any, text: Stream, image: Stream, table: Table, options: Options) -> list[Feed]:
    qkv = attention_inputs(own, [_for_attention(text), _for_attention(image)], table)
    mixed = branches.attend(own, qkv, _mask(options)).tensor_split([text.x.shape[1]], 1)
    del qkv
    layers = own.to_add_out, own.to_out[0]
    return [branches.plain([layer], x) for layer, x in zip(layers, mixed, strict=True)]


def _for_attention(stream: Stream) -> Feed:
    return normed(stream.qkv, stream.x, stream.norms[0], stream.terms[0])


def _added(streams: Sequence[Stream], feeds: list[Feed], branch: int) -> list[Stream]:
    made = sums(feeds, [one.x for one in streams], [one.terms[branch].gate for one in streams])
    return [Stream(x, *one[1:]) for x, one in zip(made, streams, strict=True)]


def single(
    own: Any,
    x: Tensor,
    terms: Terms,
    feeds: list[Feed],
    down: nn.Module,
    table: Table,
    options: Options,
) -> Tensor:
    """From the `feeds` of attention and of the feed-forward on, which it takes out of the list."""
    mixed = branches.attend(own, attention_inputs(own, [feeds.pop(0)], table), _mask(options))
    tokens = activated(down, hidden([feeds.pop()])[0], mixed)
    del mixed
    return branches.clipped(added(x, tokens, terms))


def concatenated(text: Tensor, image: Tensor) -> Tensor:
    """With no copy if one follows the other already, as they do after a single block."""
    if not is_recorded() and has_memory(text) and has_memory(image):
        (batch, length, width), strides = text.shape, text.stride()
        is_alike = image.shape[::2] == (batch, width) and image.dtype == text.dtype
        is_alike &= image.stride() == strides
        follows = image.storage_offset() == text.storage_offset() + length * strides[1]
        if is_alike and follows and text.untyped_storage() is image.untyped_storage():
            return text.as_strided((batch, length + image.shape[1], width), strides)
    return torch.cat([text, image], 1)


def _mask(options: Options) -> Tensor | None:
    return (options or {}).get("attention_mask")
