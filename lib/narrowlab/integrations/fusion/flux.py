"""FLUX.1's dual and single blocks, each with its own modulation, and GELU."""

from typing import Any

from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as upstream
from torch import Tensor

from narrowlab.integrations.fusion.diffusion import joint
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import (
    layers_of,
    modulations,
    normed,
    terms_of,
)

ATTENTION = upstream.FluxAttention, upstream.FluxAttnProcessor


class FluxTransformerBlock(DiffusersBlock, upstream.FluxTransformerBlock):  # type: ignore[misc]
    parts = *ATTENTION, AdaLayerNormZero

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        def stream(x: Tensor, values: Tensor, qkv: str, ffn: Any, *norms: Any) -> joint.Stream:
            (up, _, down), terms = ffn.net, terms_of(values, x.shape[-1])
            return joint.Stream(x, terms, norms, layers_of(self.attn, qkv), up.proj, down)

        for_text, for_image = self.norm1_context, self.norm1
        values = modulations([for_text.linear, for_image.linear], temb)
        modules = self.ff_context, for_text.norm, self.norm2_context
        text = stream(encoder_hidden_states, values[0], "to_added_qkv", *modules)
        image = stream(hidden_states, values[1], "to_qkv", self.ff, for_image.norm, self.norm2)
        return joint.dual(self.attn, text, image, image_rotary_emb, joint_attention_kwargs)


class FluxSingleTransformerBlock(DiffusersBlock, upstream.FluxSingleTransformerBlock):  # type: ignore[misc]
    parts = *ATTENTION, AdaLayerNormZeroSingle

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, ...]:
        x, own = joint.concatenated(encoder_hidden_states, hidden_states), self.attn
        (terms,) = terms_of(modulations([self.norm.linear], temb)[0], x.shape[-1])
        feeds = normed([*layers_of(own, "to_qkv"), self.proj_mlp], x, self.norm.norm, terms).cut(-1)
        given = image_rotary_emb, joint_attention_kwargs
        x = joint.single(own, x, terms, feeds, self.proj_out, *given)
        return x.tensor_split([encoder_hidden_states.shape[1]], 1)
