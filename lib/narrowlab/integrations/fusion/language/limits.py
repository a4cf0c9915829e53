"""Where the fused loop would give something else than transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from narrowlab.formats.registry import OURS
from narrowlab.nn.forwards import is_wrapped
from narrowlab.nn.linear import QuantLinear
from narrowlab.runtime.device import autocast_dtype

PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
MIXTURE = ("SparseMoeBlock", "TopKRouter", "Experts")
PLAIN = ("Linear", "Embedding", "ModuleList", "SiLU", "SiLUActivation")
OWN = ("QuantEmbedding", "QuantExperts")
ATTENTIONS = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")
FORMATS = {type(format) for format in OURS}  # a graph can hold their steps
CACHES = ("cache", "past_key_values")  # as transformers has called it
INPUTS = (*CACHES, "inputs_embeds", "position_ids", "use_cache", "logits_to_keep")
LOOP = ("logits_processor", "stopping_criteria", "streamer", "tokenizer")


def why_not_model(model: Any, family: str) -> str | None:
    """A graph replays kernels, and no Python: so every module must be one whose work is known."""
    if not (attention := model.config._attn_implementation).startswith(ATTENTIONS):
        return f"its attention is {attention}"
    known = {*PLAIN, *OWN, *(family + part for part in (*PARTS, *MIXTURE))}
    devices = set()
    for module in modules_in(model):
        kind = type(module)
        if isinstance(module, QuantLinear):
            if type(module.format) not in FORMATS:
                return f"it has layers in {module.format.name}"
        elif kind.__name__ not in known or not kind.__module__.startswith(
            ("torch.", "transformers.", "narrowlab.")
        ):
            return f"it holds a {kind.__module__}.{kind.__name__}"
        if _is_watched(module):
            return f"a {kind.__name__} in it has a hook, or another forward"
        for one in module._parameters.values():
            if one is not None:
                devices.add(one.device)
                if kind is nn.Linear and type(one) is not nn.Parameter:
                    return f"it has a weight that is a {type(one).__name__}"
    return "it is on several devices" if len(devices) > 1 else None


def why_not_call(
    model: Any,
    input_ids: Tensor,
    generation_config: Any,
    attention_mask: Tensor | None = None,
    **given: Any,
) -> str | None:
    for name, value in given.items():
        if name not in (*INPUTS, *LOOP) and value is not None and value is not False:
            return f"it is given {name}"
    for name in ("output_attentions", "output_hidden_states", "prefill_chunk_size", "is_assistant"):
        if getattr(generation_config, name):
            return f"{name} is set"
    cache = cache_in(given)[1]
    if getattr(cache, "_is_user_defined", False):
        return "it is given a cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return "use_cache is off" if cache is None else "cache_implementation is set"
    if input_ids.device != model.device:
        return f"the tokens are on {input_ids.device}, and the model is on {model.device}"
    is_noisy = model.config.attention_dropout or getattr(model.config, "router_jitter_noise", 0)
    if autocast_dtype(input_ids) or (model.training and is_noisy):
        return "autocast or dropout is on"
    if attention_mask is not None:
        seen = attention_mask.bool()
        if not torch.equal(seen, seen.cummax(1).values) or not seen[:, -1].all():
            return "the attention mask hides more than padding on the left"
    return None


def modules_in(model: nn.Module) -> list[Any]:
    """`Module.modules` makes their names too, which delays the first token by milliseconds."""
    found: list[Any] = [model]
    for module in found:
        found += [one for one in module._modules.values() if one is not None]
    return found


def cache_in(given: dict[str, Any]) -> tuple[str, Any]:
    return next(((name, given[name]) for name in CACHES if name in given), ("", None))


def _is_watched(module: nn.Module) -> bool:
    """transformers leaves hooks of its own, which are idle unless hidden states are asked for."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if not getattr(hook, "__module__", "").startswith("transformers."):
            return True
    return is_wrapped(module) or module._compiled_call_impl is not None
