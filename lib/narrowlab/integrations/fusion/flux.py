"""FLUX.1's dual and single blocks, each with its own modulation, and GELU."""

from typing import Any

from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as upstream
from torch import Tensor

from narrowlab.integrations.fusion.diffusion import joint
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import (
    Terms,
    layers_of,
    normed,
    parted,
    terms_of,
)
from narrowlab.integrations.fusion.diffusion.projecting import concatenated, project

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
        def stream(x: Tensor, first: Any, second: Any, qkv: Any, ffn: Any) -> joint.Stream:
            up, _, down = ffn.net
            return joint.Stream(x, _terms(first, temb), (first.norm, second), qkv, up.proj, down)

        text_qkv, qkv = layers_of(self.attn, "to_added_qkv"), layers_of(self.attn, "to_qkv")
        modules = self.norm1_context, self.norm2_context, text_qkv, self.ff_context
        text = stream(encoder_hidden_states, *modules)
        image = stream(hidden_states, self.norm1, self.norm2, qkv, self.ff)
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
        x, (terms,) = concatenated(encoder_hidden_states, hidden_states), _terms(self.norm, temb)
        layers = [*layers_of(self.attn, "to_qkv"), self.proj_mlp]
        (made,) = project(normed(layers, x, self.norm.norm, terms))
        made[:-1] = parted(made[:-1], 3)
        given = image_rotary_emb, joint_attention_kwargs
        x = joint.single(self.attn, x, terms, made, self.proj_out, *given)
        return x.tensor_split([encoder_hidden_states.shape[1]], 1)


def _terms(norm: Any, temb: Tensor) -> list[Terms]:
    return terms_of(norm.linear(norm.silu(temb)), norm.norm.normalized_shape[0])
