"""Z-Image's block: an RMSNorm before and after each branch, a scale and a gate, and no shift."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers import transformer_z_image as upstream
from torch import Tensor, nn

from narrowlab.integrations.attention import rerouted
from narrowlab.integrations.fusion.block import FusedBlock, format_for, is_watched
from narrowlab.ops.elementwise.residual import gated_residual
from narrowlab.ops.elementwise.rope import norm_rope
from narrowlab.ops.quantize.public import adaln, swiglu


# It keeps the name, by which diffusers finds the blocks to compile, and to offload whole.
class ZImageTransformerBlock(FusedBlock, upstream.ZImageTransformerBlock):  # type: ignore[misc]
    attention: Any
    feed_forward: Any
    adaLN_modulation: Any
    dim: int
    head_dim: int

    @staticmethod
    def why_not(block: Any) -> str | None:
        attention, ffn = block.attention, block.feed_forward
        norms = [block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2]
        norms += [attention.norm_q, attention.norm_k]
        if type(attention.processor) is not upstream.ZSingleStreamAttnProcessor:
            return "its attention has a processor of its own"
        if type(ffn) is not upstream.FeedForward or any(type(one) is not RMSNorm for one in norms):
            return "its norms or its feed-forward are not Z-Image's"
        if is_watched(attention, ffn, *norms):
            return "its attention, its feed-forward or one of its norms has a hook"
        return None

    def fused_forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        freqs_cis: Tensor,
        adaln_input: Tensor | None = None,
        noise_mask: Tensor | None = None,
        adaln_noisy: Tensor | None = None,
        adaln_clean: Tensor | None = None,
    ) -> Tensor:
        scale1 = gate1 = scale2 = gate2 = None
        if self.modulation:
            timing = adaln_input, noise_mask, adaln_noisy, adaln_clean
            scale1, scale2, gate1, gate2 = self._terms(*timing)
        x = _add(x, self._attend(x, scale1, attn_mask, freqs_cis), self.attention_norm2, gate1)
        ffn = self.feed_forward
        gate, up = _project(x, self.ffn_norm1, scale2, ffn.w1, ffn.w3)
        del scale1, scale2  # a step's memory peaks on the next line, and these can be per token
        hidden = swiglu(gate, up, out_format=format_for(ffn.w2))
        del gate, up
        return _add(x, ffn.w2(hidden), self.ffn_norm2, gate2)

    def _terms(
        self, time: Tensor | None, mask: Tensor | None, noisy: Tensor | None, clean: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Both scales and then both gates, for each batch item or, with a `mask`, each token."""
        modulate = self.adaLN_modulation
        if mask is None:
            terms = modulate(time)
        else:
            choices = modulate(noisy)[:, None], modulate(clean)[:, None]
            terms = torch.where(mask[..., None] == 1, *choices)
        scales, gates = terms.view(terms.shape[0], -1, 2, 2, self.dim).unbind(3)
        return *scales.unbind(2), *gates.tanh().unbind(2)

    def _attend(
        self, x: Tensor, scale: Tensor | None, mask: Tensor | None, turns: Tensor
    ) -> Tensor:
        own = self.attention
        projected = _project(x, self.attention_norm1, scale, own.to_q, own.to_k, own.to_v)
        heads = *x.shape[:2], own.heads, self.head_dim
        q, k, v = [part.view(heads) for part in projected]
        with rerouted(own):
            mixed = dispatch_attention_fn(
                _turn(q, own.norm_q, turns),
                _turn(k, own.norm_k, turns),
                v,
                attn_mask=mask[:, None, None] if mask is not None and mask.ndim == 2 else mask,
                backend=own.processor._attention_backend,
                parallel_config=own.processor._parallel_config,
            )
        del projected, q, k, v
        projection, dropout = own.to_out
        return dropout(projection(mixed.flatten(2)))


def _project(x: Tensor, norm: Any, scale: Tensor | None, *layers: nn.Module) -> list[Tensor]:
    """Normalize, modulate and quantize once for all of `layers`."""
    format = format_for(*layers)
    tokens = adaln(x, scale, norm="rms", weight=norm.weight, eps=norm.eps, out_format=format)
    return [layer(tokens) for layer in layers]


def _turn(x: Tensor, norm: Any, turns: Tensor) -> Tensor:
    return norm_rope(x, norm.weight, turns, norm.eps)


def _add(x: Tensor, branch: Tensor, norm: Any, gate: Tensor | None) -> Tensor:
    return gated_residual(x, branch, norm.weight, gate, norm.eps)
