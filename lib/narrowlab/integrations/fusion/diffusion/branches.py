"""The steps of a block's branches, each of which is one op. Streams are (B, S, D)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.integrations.attention import rerouted
from narrowlab.integrations.fusion.diffusion.endings import Hidden, sums
from narrowlab.integrations.fusion.diffusion.projecting import Feed, Layers, feed, project
from narrowlab.integrations.projections import JOINED
from narrowlab.ops.elementwise.residual import gated_residual
from narrowlab.ops.quantize.public import activate, adaln, quantize

FP16_MOST = 65504


class Terms(NamedTuple):
    """A branch's modulation. Each is (B, 1, D), or (B, S, D) if it differs by token."""

    shift: Tensor | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None


def terms_of(values: Tensor, width: int) -> list[Terms]:
    """From (B, 3·D) values for each branch in turn, or (B, S, 3·D)."""
    parts = values.reshape(values.shape[0], -1, values.shape[-1] // width, width).unbind(2)
    return [Terms(*parts[first : first + 3]) for first in range(0, len(parts), 3)]


def modulations(layers: Layers, time: Tensor) -> list[Tensor]:
    """What each of `layers` makes of the SiLU of `time`."""
    return project(plain(layers, functional.silu(time)))[0]


def normed(layers: Layers, x: Tensor, norm: Any, terms: Terms) -> Feed:
    if isinstance(norm, nn.Identity):
        return plain(layers, x)
    shift, scale, bias = terms.shift, terms.scale, getattr(norm, "bias", None)
    if bias is not None:
        bias = bias if scale is None else bias * (1 + scale)
        shift = bias if shift is None else bias + shift
    kind = "layer" if isinstance(norm, nn.LayerNorm) else "rms"
    return feed(layers, adaln, x, scale, shift, norm=kind, weight=norm.weight, eps=norm.eps)


def plain(layers: Layers, x: Tensor) -> Feed:
    return feed(layers, quantize, x)


def activated(layer: nn.Module, hidden: Hidden, passed: Tensor | None = None) -> Feed:
    """After the columns of any `passed`."""
    return feed([layer], activate, hidden.x, hidden.up, passed, is_done=hidden.is_done)


def layers_of(attention: Any, joined: str) -> list[nn.Module]:
    """The layer of that name after `fuse_qkv_projections`, and otherwise those that it joins."""
    names = [joined] if attention.fused_projections else JOINED[joined]
    return [getattr(attention, name) for name in names]


def attend(
    attention: Any, qkv: Sequence[Tensor], mask: Tensor | None, is_self: bool = True
) -> Tensor:
    """With the layer's own backend, or in 8 bits. The result has its heads joined."""
    own = attention.processor
    options = {"backend": own._attention_backend, "parallel_config": None}
    if is_self:  # a prompt's keys are never split among devices
        options["parallel_config"] = own._parallel_config
    with rerouted(attention):
        return dispatch_attention_fn(*qkv, attn_mask=mask, **options).flatten(2)


def added(x: Tensor, last: Feed, terms: Terms, norm: Any = None) -> Tensor:
    """`x`, plus the gated result of a branch's `last` layer, after any RMSNorm."""
    if norm is None:
        return sums([last], [x], [terms.gate])[0]
    ((branch,),) = project(last)
    return gated_residual(x, branch, norm.weight, terms.gate, norm.eps)


def clipped(x: Tensor) -> Tensor:
    return x.clip_(-FP16_MOST, FP16_MOST) if x.dtype == torch.float16 else x
