"""Mistral: Llama with one sliding window for all layers, or none."""

from typing import Any

from transformers.models.mistral import modeling_mistral as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel
from narrowlab.ops.attention.step import Heads


class MistralForCausalLM(FusedLanguageModel, upstream.MistralForCausalLM):  # type: ignore[misc]
    family = "Mistral"

    @staticmethod
    def heads(attention: Any) -> Heads:
        return Heads(attention.scaling, attention.config.sliding_window)
