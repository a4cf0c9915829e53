"""Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs."""

from transformers.models.qwen3_moe import modeling_qwen3_moe as upstream

from narrowlab.integrations.fusion.language import FusedLanguageModel
from narrowlab.integrations.fusion.qwen3 import Qwen3ForCausalLM


class Qwen3MoeForCausalLM(FusedLanguageModel, upstream.Qwen3MoeForCausalLM):  # type: ignore[misc]
    family = "Qwen3Moe"
    heads = staticmethod(Qwen3ForCausalLM.heads)
