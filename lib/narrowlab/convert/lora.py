"""Folding PEFT's LoRA adapters into the layers under them."""

import sys
from typing import Any

from torch import nn

from narrowlab.nn.linear import is_finite


def merge_lora(model: nn.Module) -> nn.Module:
    """Add each active adapter to its base weight, quantize that again, and remove the adapter.

    Works in place. Returns the model without its `PeftModel` wrapper, ready for `save`.
    """
    peft = sys.modules.get("peft")  # a model with adapters has imported it
    modules = model.named_modules(remove_duplicate=False)
    adapted = {
        name: module
        for name, module in modules
        if peft and name and isinstance(module, peft.tuners.lora.LoraLayer)
    }
    if peft is None or not adapted:
        raise ValueError("the model has no LoRA adapter to merge")
    for name, layer in adapted.items():
        _check(name, layer)
    if isinstance(model, peft.PeftModel | peft.LoraModel):
        return model.merge_and_unload()
    for name, layer in adapted.items():
        if not layer.merged:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    return model


def _check(name: str, layer: Any) -> None:
    active = [] if layer.disable_adapters else layer.active_adapters
    if idle := sorted(set(layer.r) - set(active)):
        raise ValueError(
            f"{name} has the inactive adapter {idle[0]!r}, which merging would discard; "
            "activate or delete it first"
        )
    own = (tensor for key, tensor in layer.named_parameters() if key.startswith("lora_"))
    if not all(map(is_finite, own)):
        raise ValueError(f"the adapter of {name} holds NaN or infinity; nothing was merged")
