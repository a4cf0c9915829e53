"""A block's linear layers: what tokens they take, and which of them run as one op."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from narrowlab.integrations.fusion.block import format_for
from narrowlab.integrations.fusion.diffusion.bare import as_bare
from narrowlab.nn import joint
from narrowlab.nn.joint import Bare
from narrowlab.ops.quantize.activations import Activations
from narrowlab.ops.quantize.public import quantize

Layers = Sequence[nn.Module]


class Feed(NamedTuple):
    """Tokens, and the layers that take them. Those that are not `Bare` are to be called."""

    tokens: Any  # a tensor, or `Activations`
    layers: Sequence[Any]

    def cut(self, count: int) -> list["Feed"]:
        return [Feed(self.tokens, self.layers[:count]), Feed(self.tokens, self.layers[count:])]


def feed(layers: Layers, producer: Callable[..., Any], x: Tensor, *args: Any, **given: Any) -> Feed:
    """What `producer` makes of `x`, quantized once if all of `layers` can take it so."""
    bare = [as_bare(layer) or layer for layer in layers]
    format = format_for(*[one.layer if isinstance(one, Bare) else one for one in bare])
    if format is None and producer is quantize:
        return Feed(x, layers)
    tokens = producer(x, *args, out_format=format, act_scale="token", **given)
    return Feed(tokens, bare if format else layers)


def parted(one: Feed, shares: Sequence[int]) -> Feed:
    """With a layer for each share, though a single one may give them all side by side."""
    if len(one.layers) == len(shares):
        return one
    (layer,) = one.layers
    whole = None if isinstance(layer, Bare) else layer(one.tokens)
    width = layer.layer.out_features if whole is None else whole.shape[-1]
    ends = pairwise([0, *[width * end // sum(shares) for end in accumulate(shares)]])
    if whole is None:
        return Feed(one.tokens, [Bare(layer.layer, layer.adapters, pair) for pair in ends])
    return Feed(whole, [partial(_columns, *pair) for pair in ends])


def _columns(start: int, end: int, whole: Tensor) -> Tensor:
    return whole[..., start:end]


def project(*feeds: Feed) -> list[list[Tensor]]:
    """The results of each feed's layers. Those that are bare are one op, if their tokens agree."""
    fed = [Feed(x, [one for one in layers if isinstance(one, Bare)]) for x, layers in feeds]
    fed = [one for one in fed if one.layers]
    given = as_one(fed) if fed else None
    if fed and not given:
        return [project(one)[0] for one in feeds]
    made = iter(joint.multiply(*given) if given else ())
    return [
        [next(made) if isinstance(layer, Bare) else layer(tokens) for layer in layers]
        for tokens, layers in feeds
    ]


def as_one(feeds: Sequence[Feed]) -> tuple[list[Activations], list[tuple[int, Bare]]] | None:
    """What `joint.multiply` takes, if it can take all of `feeds`."""
    layers = [(source, layer) for source, one in enumerate(feeds) for layer in one.layers]
    if not all(isinstance(layer, Bare) for _, layer in layers):
        return None
    tokens = [one.tokens for one in feeds]
    kinds = [(x.format, x.dtype, x.codes.shape[-1]) for x in tokens]
    return (tokens, layers) if kinds.count(kinds[0]) == len(kinds) else None
