"""Qwen3: Qwen2 with an RMSNorm on each query and key."""

from typing import Any

from transformers.models.qwen3 import modeling_qwen3 as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel
from narrowlab.ops.attention.step import Heads


class Qwen3ForCausalLM(FusedLanguageModel, upstream.Qwen3ForCausalLM):  # type: ignore[misc]
    family = "Qwen3"

    @staticmethod
    def heads(attention: Any) -> Heads:
        q, k = attention.q_norm, attention.k_norm
        norms = q.weight, k.weight, q.variance_epsilon
        return Heads(attention.scaling, attention.sliding_window, *norms)
