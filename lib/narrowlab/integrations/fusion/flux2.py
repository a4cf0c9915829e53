"""FLUX.2's dual and single blocks, which are given their modulation, and have SwiGLU."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as upstream
from torch import Tensor

from narrowlab.integrations.fusion.diffusion import joint
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import layers_of, normed, terms_of
from narrowlab.integrations.fusion.diffusion.projecting import parted


class Flux2TransformerBlock(DiffusersBlock, upstream.Flux2TransformerBlock):  # type: ignore[misc]
    parts = (
        *(upstream.Flux2Attention, upstream.Flux2AttnProcessor),
        *(upstream.Flux2FeedForward, upstream.Flux2SwiGLU),
    )

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod_img: Tensor,
        temb_mod_txt: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        def stream(x: Tensor, values: Tensor, qkv: Any, ffn: Any, *norms: Any) -> joint.Stream:
            terms = terms_of(values, x.shape[-1])
            return joint.Stream(x, terms, norms, qkv, ffn.linear_in, ffn.linear_out, ways=2)

        own = self.attn
        modules = (
            layers_of(own, "to_added_qkv"),
            self.ff_context,
            self.norm1_context,
            self.norm2_context,
        )
        text = stream(encoder_hidden_states, temb_mod_txt, *modules)
        modules = layers_of(own, "to_qkv"), self.ff, self.norm1, self.norm2
        image = stream(hidden_states, temb_mod_img, *modules)
        return joint.dual(own, text, image, image_rotary_emb, joint_attention_kwargs)


class Flux2SingleTransformerBlock(DiffusersBlock, upstream.Flux2SingleTransformerBlock):  # type: ignore[misc]
    parts = (
        *(upstream.Flux2ParallelSelfAttention, upstream.Flux2ParallelSelfAttnProcessor),
        upstream.Flux2SwiGLU,
    )

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        temb_mod: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        split_hidden_states: bool = False,
        text_seq_len: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, own = hidden_states, self.attn
        if encoder_hidden_states is not None:
            x, text_seq_len = (
                torch.cat([encoder_hidden_states, x], 1),
                encoder_hidden_states.shape[1],
            )
        (terms,) = terms_of(temb_mod, x.shape[-1])
        widths = [own.inner_dim] * 3 + [own.mlp_hidden_dim] * 2
        feeds = parted(normed([own.to_qkv_mlp_proj], x, self.norm, terms), widths).cut(3)
        x = joint.single(own, x, terms, feeds, own.to_out, image_rotary_emb, joint_attention_kwargs)
        return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x
