"""A block's linear layers: what tokens they take, and which of them run as one op."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowlab.integrations.fusion.block import format_for, is_watched
from narrowlab.nn import joint
from narrowlab.nn.joint import Bare
from narrowlab.nn.linear import QuantLinear
from narrowlab.ops.elementwise.residual import gated_residual
from narrowlab.ops.entry import is_recorded
from narrowlab.ops.quantize.activations import Activations
from narrowlab.ops.quantize.public import quantize
from narrowlab.ops.scaled_gemm.joint import Adapter
from narrowlab.ops.scaled_gemm.wgmma import Residual
from narrowlab.runtime.launcher import has_memory

Layers = Sequence[nn.Module]


class Feed(NamedTuple):
    """Tokens, and the layers that take them. Those that are not `Bare` are to be called."""

    tokens: Tensor | Activations
    layers: Sequence[Bare | nn.Module]


def feed(layers: Layers, producer: Callable[..., Any], x: Tensor, *args: Any, **given: Any) -> Feed:
    """What `producer` makes of `x`, quantized once if all of `layers` can take it so."""
    bare = [_bare(layer) or layer for layer in layers]
    format = format_for(*[one.layer if isinstance(one, Bare) else one for one in bare])
    if format is None and producer is quantize:
        return Feed(x, layers)
    tokens = producer(x, *args, out_format=format, act_scale="token", **given)
    return Feed(tokens, bare if format else layers)


def project(*feeds: Feed, adjoin: bool = False) -> list[list[Tensor]]:
    """The results of each feed's layers. Those that are bare are one op, if their tokens agree.

    With `adjoin`, the last results of two feeds may come so that `concatenated` copies nothing.
    """
    fed: list[Any] = [one for one in feeds if any(isinstance(part, Bare) for part in one.layers)]
    if not _agree(fed):
        return [project(one)[0] for one in feeds]
    bare = [
        (source, layer)
        for source, one in enumerate(fed)
        for layer in one.layers
        if isinstance(layer, Bare)
    ]
    made = iter(joint.multiply([one.tokens for one in fed], bare, (), adjoin) if fed else ())
    return [
        [next(made) if isinstance(layer, Bare) else layer(tokens) for layer in layers]
        for tokens, layers in feeds
    ]


def project_onto(feeds: Sequence[Feed], onto: Sequence[Residual]) -> list[Tensor]:
    """x + gate·y, for the y of each feed's single layer. Bare ones add it as they multiply."""
    layers: list[Any] = [layer for one in feeds for layer in one.layers]
    if all(isinstance(one, Bare) for one in layers) and _agree(feeds):
        tokens: list[Any] = [one.tokens for one in feeds]
        return joint.multiply(tokens, list(enumerate(layers)), onto)
    pairs = zip(project(*feeds), onto, strict=True)
    return [gated_residual(x, y, None, gate, 0.0) for (y,), (x, gate) in pairs]


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    """Along the tokens. Those that lie one after the other already are not copied."""
    if not is_recorded() and has_memory(first) and has_memory(second):
        (batch, length, width), strides = first.shape, first.stride()
        is_alike = second.shape[::2] == (batch, width) and second.dtype == first.dtype
        is_alike = is_alike and second.stride()[batch == 1 :] == strides[batch == 1 :]
        follows = second.storage_offset() == first.storage_offset() + length * strides[1]
        if is_alike and follows and first.untyped_storage() is second.untyped_storage():
            return first.as_strided((batch, length + second.shape[1], width), strides)
    return torch.cat([first, second], 1)


def _agree(feeds: Sequence[Any]) -> bool:
    kinds = [(*one.tokens[3:], one.tokens.shape[-1]) for one in feeds]
    return all(kind == kinds[0] for kind in kinds)


def _bare(layer: Any) -> Bare | None:
    if is_watched(layer):
        return None
    if type(layer) is QuantLinear:
        return Bare(layer) if layer.input_format in joint.INPUT_FORMATS else None
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    base, adapters = _bare(layer.base_layer), _adapters(layer)
    if base is None or adapters is None:
        return None
    return Bare(base.layer, [*base.adapters, *adapters])


def _adapters(layer: Any) -> list[Adapter] | None:
    """What one of PEFT's layers adds to its base just now, or None if that is not plain LoRA."""
    if layer.merged or layer.disable_adapters:
        return None if layer.merged and layer.disable_adapters else []  # a call would unmerge it
    adapters, downs = [], layer.lora_A
    for name in layer.active_adapters:
        if name not in downs:
            continue
        down, up, dropout = downs[name], layer.lora_B[name], layer.lora_dropout[name]
        is_plain = type(down) is nn.Linear and type(up) is nn.Linear and up.bias is None
        drops = dropout.training and type(dropout) is not nn.Identity
        if not is_plain or drops or name in layer.lora_variant or is_watched(down, up, dropout):
            return None
        adapters.append(Adapter(down.weight, up.weight, layer.scaling[name]))
    return adapters
