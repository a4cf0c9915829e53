"""Wan's block: self-attention, then attention to the prompt and to any first frame, then GELU."""

from typing import Any

from diffusers.models.transformers import transformer_wan as upstream
from torch import Tensor

from narrowlab.integrations.fusion.diffusion.block import DiffusersBlock
from narrowlab.integrations.fusion.diffusion.branches import (
    Terms,
    activated,
    added,
    attend,
    layers_of,
    normed,
    plain,
    terms_of,
)
from narrowlab.integrations.fusion.diffusion.endings import attention_inputs, hidden
from narrowlab.integrations.fusion.diffusion.projecting import Feed, parted, project
from narrowlab.ops.quantize.public import adaln

PROMPT_TOKENS = 512  # the last of the context, after any of an image


class WanTransformerBlock(DiffusersBlock, upstream.WanTransformerBlock):  # type: ignore[misc]
    parts = upstream.WanAttention, upstream.WanAttnProcessor

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        x, (up, _, down) = hidden_states, self.ffn.net
        first, last = terms_of((self.scale_shift_table + temb.float()).flatten(-2), x.shape[-1])
        x = added(x, _attend_to_itself(self.attn1, x, self.norm1, first, rotary_emb), first)
        x = added(x, _attend_to(encoder_hidden_states, self.attn2, x, self.norm2), Terms())
        return added(x, activated(down, hidden([normed([up.proj], x, self.norm3, last)])[0]), last)


def _attend_to_itself(own: Any, x: Tensor, norm: Any, terms: Terms, table: Any) -> Feed:
    qkv = attention_inputs(own, [normed(layers_of(own, "to_qkv"), x, norm, terms)], table)
    mixed = attend(own, qkv, None)
    del qkv
    return plain([own.to_out[0]], mixed)


def _attend_to(context: Tensor, own: Any, x: Tensor, norm: Any) -> Feed:
    def heads(values: Tensor, norm: Any) -> Tensor:
        values = adaln(values, norm="rms", weight=norm.weight, eps=norm.eps)
        return values.unflatten(-1, (own.heads, -1))

    def for_keys_and_values(joined: str, tokens: Tensor) -> Feed:
        return parted(plain(layers_of(own, joined), tokens), (1, 1))

    def attended(results: list[Tensor], norm: Any) -> Tensor:
        k, v = results
        return attend(own, (q, heads(k, norm), v.unflatten(-1, (own.heads, -1))), None, False)

    first = 0 if own.add_k_proj is None else context.shape[1] - PROMPT_TOKENS
    feeds = [for_keys_and_values("to_kv", context[:, first:])]
    if own.add_k_proj is not None:
        feeds.append(for_keys_and_values("to_added_kv", context[:, :first]))
    (q,), prompt, *image = project(normed([own.to_q], x, norm, Terms()), *feeds)
    q = heads(q, own.norm_q)
    mixed = attended(prompt, own.norm_k)
    if image:
        mixed += attended(image[0], own.norm_added_k)
    return plain([own.to_out[0]], mixed)
