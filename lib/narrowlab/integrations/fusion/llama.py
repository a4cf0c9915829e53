"""Llama, whose layout the other families vary. The class keeps its name, which a save records."""

from transformers.models.llama import modeling_llama as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel


class LlamaForCausalLM(FusedLanguageModel, upstream.LlamaForCausalLM):  # type: ignore[misc]
    family = "Llama"
