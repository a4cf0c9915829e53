"""Qwen2: Llama with biases on q, k and v, and a sliding window in some layers."""

from typing import Any

from transformers.models.qwen2 import modeling_qwen2 as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel
from narrowlab.ops.attention.step import Heads


class Qwen2ForCausalLM(FusedLanguageModel, upstream.Qwen2ForCausalLM):  # type: ignore[misc]
    family = "Qwen2"

    @staticmethod
    def heads(attention: Any) -> Heads:
        return Heads(attention.scaling, attention.sliding_window)
