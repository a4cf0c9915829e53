"""Qwen-Image's dual block: FLUX.1's, with a mask over the prompt, and a choice of modulation."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as upstream
from torch import Tensor
from torch.nn import functional

from narrowlab.integrations.fusion.diffusion import joint
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import terms_of


class QwenImageTransformerBlock(DiffusersBlock, upstream.QwenImageTransformerBlock):  # type: ignore[misc]
    parts = Attention, upstream.QwenDoubleStreamAttnProcessor2_0

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def stream(x: Tensor, values: Tensor, qkv: Any, ffn: Any, *norms: Any) -> joint.Stream:
            up, _, down = ffn.net
            return joint.Stream(x, terms_of(values, self.dim), norms, qkv, up.proj, down)

        if (joint_attention_kwargs or {}).get("attention_mask") is not None:
            raise ValueError("Qwen-Image takes no attention_mask; give encoder_hidden_states_mask")
        own, values, mask = self.attn, self.img_mod(temb), encoder_hidden_states_mask
        if modulate_index is not None:  # an edit's reference images are at time zero
            values = torch.where(modulate_index[..., None] == 0, *values[:, None].chunk(2))
        modules = (own.to_q, own.to_k, own.to_v), self.img_mlp, self.img_norm1, self.img_norm2
        image = stream(hidden_states, values, *modules)
        values = self.txt_mod(temb.chunk(2)[0] if self.zero_cond_t else temb)
        qkv = own.add_q_proj, own.add_k_proj, own.add_v_proj
        text = stream(
            encoder_hidden_states, values, qkv, self.txt_mlp, self.txt_norm1, self.txt_norm2
        )
        if mask is not None:
            mask = functional.pad(mask, (0, hidden_states.shape[1]), value=True)[:, None, None]
        turns = image_rotary_emb and torch.cat(image_rotary_emb[::-1])
        return joint.dual(own, text, image, turns, {"attention_mask": mask})
