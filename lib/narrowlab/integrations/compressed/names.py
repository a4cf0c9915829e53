"""Servers and llm-compressor keep a model's original names, which transformers may have changed."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from narrowlab.formats.base import Tensors


def renamed(tensors: Tensors, skeleton: Any) -> Tensors:
    """Under the names of the skeleton's modules."""
    rules = [
        one for one in get_model_conversion_mapping(skeleton) if isinstance(one, WeightRenaming)
    ]
    modules = dict(skeleton.named_modules(remove_duplicate=False))

    def own(name: str) -> str:
        return name if name.rpartition(".")[0] in modules else rename_source_key(name, rules, [])[0]

    return {own(name): tensor for name, tensor in tensors.items()}


def rearranged(model: Any, layers: list[str]) -> list[str]:
    """Those `layers` whose weight transformers splits, joins or permutes when it saves."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    back = [one.reverse_transform() for one in rules if isinstance(one, WeightConverter)]
    return [name for name in layers if rename_source_key(f"{name}.weight", [], back)[1]]
