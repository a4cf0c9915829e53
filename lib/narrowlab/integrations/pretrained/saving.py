"""`save_pretrained` for a model with quantized layers, however it came by them."""

import json
import os
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.convert.checkpoint import checksums
from narrowlab.convert.checkpoint.contents import join
from narrowlab.formats.base import Tensors
from narrowlab.integrations.pretrained.manifest import Manifest, flatten, parts
from narrowlab.integrations.pretrained.settings import Method
from narrowlab.nn.linear import QuantLinear
from narrowlab.results.atomic import write_text

# transformers only warns of an unknown `quant_method`. It stops at this entry, and shows the text.
GUARD = "transformers_weights"
GUARD_TEXT = "narrowlab (this model is quantized; import narrowlab before from_pretrained)"


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    is_diffusers = "_internal_dict" in vars(model)
    if not is_diffusers and getattr(model, "_hf_peft_config_loaded", False):  # adapters alone
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
    fields = Manifest.of(model).model_dump(mode="json", exclude_defaults=True)
    twin = with_config(model, {"quant_method": Method.NARROWLAB.value, "version": 1} | fields)
    vars(twin)["state_dict"] = lambda: _state(model)
    if not is_diffusers:
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = flatten(kwargs["state_dict"])
        kwargs["save_original_format"] = False  # which would split and join codes as floats
    file = Path(save_directory, "config.json")
    before = file.stat().st_mtime_ns if file.exists() else None
    result = type(model).save_pretrained(twin, save_directory, *args, **kwargs)
    is_first = not (torch.distributed.is_initialized() and torch.distributed.get_rank())
    if is_first and file.exists() and file.stat().st_mtime_ns != before:
        checksums.write_beside(file.parent)
        if not is_diffusers:
            guarded = json.loads(file.read_bytes()) | {GUARD: GUARD_TEXT}
            write_text(file, json.dumps(guarded, indent=2) + "\n")
    return result


def with_config(model: Any, entry: dict[str, Any]) -> Any:
    """A model with the very modules of `model`, no quantizer, and this `quantization_config`."""
    twin = copy(model)
    vars(twin).pop("hf_quantizer", None)
    if (config := vars(model).get("_internal_dict")) is not None:
        vars(twin)["_internal_dict"] = type(config)({**config, "quantization_config": entry})
    else:
        twin.config = deepcopy(model.config)
        twin.config.quantization_config = entry
    return twin


def _state(model: nn.Module) -> Tensors:
    state = flatten(model.state_dict())
    for path, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            for key, tensor in parts(layer).items():
                if state[join(path, key)].dtype != tensor.dtype:
                    state[join(path, key)] = tensor
    return state
