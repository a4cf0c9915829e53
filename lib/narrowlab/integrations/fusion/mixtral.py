"""Mixtral: Mistral with experts in place of each MLP."""

from transformers.models.mixtral import modeling_mixtral as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel
from narrowlab.integrations.fusion.mistral import MistralForCausalLM


class MixtralForCausalLM(FusedLanguageModel, upstream.MixtralForCausalLM):  # type: ignore[misc]
    family = "Mixtral"
    heads = staticmethod(MistralForCausalLM.heads)
