"""Qwen-Image's dual block: FLUX.1's, with a mask over the prompt, and a choice of modulation."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as upstream
from torch import Tensor
from torch.nn import functional

from narrowlab.integrations.fusion.diffusion import joint
from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import modulations, terms_of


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
        own, mask = self.attn, encoder_hidden_states_mask
        (_, for_image), (_, for_text) = self.img_mod, self.txt_mod
        values, text_values = modulations([for_image, for_text], temb)
        if modulate_index is not None:  # an edit's reference images are at time zero
            now, at_zero = values[:, None].chunk(2)
            values = torch.where(modulate_index[..., None] == 0, now, at_zero)
        qkv = own.to_q, own.to_k, own.to_v
        image = stream(hidden_states, values, qkv, self.img_mlp, self.img_norm1, self.img_norm2)
        values = text_values.chunk(2)[0] if self.zero_cond_t else text_values
        qkv = own.add_q_proj, own.add_k_proj, own.add_v_proj
        text = stream(
            encoder_hidden_states, values, qkv, self.txt_mlp, self.txt_norm1, self.txt_norm2
        )
        if mask is not None:
            mask = functional.pad(mask, (0, hidden_states.shape[1]), value=True)[:, None, None]
        turns = image_rotary_emb and torch.cat(image_rotary_emb[::-1])
        return joint.dual(own, text, image, turns, {"attention_mask": mask})
