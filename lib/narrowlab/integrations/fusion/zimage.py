"""Z-Image's block: an RMSNorm before and after each branch, a scale and a gate, and no shift."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_z_image as upstream
from torch import Tensor

from narrowlab.integrations.fusion.diffusion import branches
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import Terms, added, normed
from narrowlab.integrations.fusion.diffusion.endings import attention_inputs, hidden
from narrowlab.integrations.fusion.diffusion.projecting import Feed


class ZImageTransformerBlock(DiffusersBlock, upstream.ZImageTransformerBlock):  # type: ignore[misc]
    parts = Attention, upstream.ZSingleStreamAttnProcessor, upstream.FeedForward

    def fused_forward(
        self: Any,
        x: Tensor,
        attn_mask: Tensor | None,
        freqs_cis: Tensor,
        adaln_input: Tensor | None = None,
        noise_mask: Tensor | None = None,
        adaln_noisy: Tensor | None = None,
        adaln_clean: Tensor | None = None,
    ) -> Tensor:
        first, last, ffn = Terms(), Terms(), self.feed_forward
        if self.modulation:
            first, last = self._terms(adaln_input, noise_mask, adaln_noisy, adaln_clean)
        x = added(x, self._attend(x, first, attn_mask, freqs_cis), first, self.attention_norm2)
        (values,) = hidden([normed([ffn.w1, ffn.w3], x, self.ffn_norm1, last)])
        del first  # a step's memory peaks on the next line, and scales can be per token
        last = Terms(gate=last.gate)
        tokens = branches.activated(ffn.w2, values)
        del values
        return added(x, tokens, last, self.ffn_norm2)

    def _terms(
        self: Any,
        time: Tensor | None,
        mask: Tensor | None,
        noisy: Tensor | None,
        clean: Tensor | None,
    ) -> list[Terms]:
        """For each batch item or, with a `mask`, each token."""
        modulate = self.adaLN_modulation
        if mask is None:
            terms = modulate(time)
        else:
            choices = modulate(noisy)[:, None], modulate(clean)[:, None]
            terms = torch.where(mask[..., None] == 1, *choices)
        scales, gates = terms.view(terms.shape[0], -1, 2, 2, self.dim).unbind(3)
        pairs = zip(scales.unbind(2), gates.tanh().unbind(2), strict=True)
        return [Terms(None, scale, gate) for scale, gate in pairs]

    def _attend(self: Any, x: Tensor, terms: Terms, mask: Tensor | None, turns: Tensor) -> Feed:
        own, norm = self.attention, self.attention_norm1
        qkv = attention_inputs(own, [normed([own.to_q, own.to_k, own.to_v], x, norm, terms)], turns)
        mask = mask[:, None, None] if mask is not None and mask.ndim == 2 else mask
        mixed = branches.attend(own, qkv, mask)
        del qkv
        return branches.plain([own.to_out[0]], mixed)
