"""The methods of transformers' and diffusers' models that would misread quantized layers."""

import json
import os
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.integrations import peft, projections
from narrowlab.integrations.override import override
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.quantized import Quantized
from narrowlab.nn.stored import placeholder
from narrowlab.results.atomic import write_text

REFUSAL = "narrowlab (from_pretrained cannot read its quantized layers; use nl.save and nl.load)"
# Each library stops at its entry in config.json and shows the text, with or without narrowlab.
# transformers would only warn of an unknown `quant_method`.
TRANSFORMERS_ENTRY = {"transformers_weights": REFUSAL}
DIFFUSERS_ENTRY = {"quantization_config": {"quant_method": REFUSAL}}


def adapt(model: nn.Module) -> None:
    """Called whenever layers of `model` have been converted, in either direction."""
    peft.adapt(model)
    projections.adapt(model)
    for module in model.modules():
        if _is_diffusers(module):
            config = vars(module).get("_internal_dict", {})
            if DIFFUSERS_ENTRY.items() <= config.items():  # a skeleton made from a saved config
                kept = {key: config[key] for key in config if key not in DIFFUSERS_ENTRY}
                vars(module)["_internal_dict"] = type(config)(kept)
            override(module, _holds(module, LibraryLinear), state_dict=_state_dict)
        elif not _is(module, "transformers.modeling_utils", "PreTrainedModel"):
            continue
        wanted = _holds(module, Quantized)
        override(module, wanted, num_parameters=_num_parameters, save_pretrained=_save_pretrained)


def _is(module: nn.Module, home: str, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(home), kind, ()))


def _is_diffusers(module: nn.Module) -> bool:
    return _is(module, "diffusers.models.modeling_utils", "ModelMixin")


def _holds(model: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """Of the dense model: neither two codes a byte nor their scales change how many there are."""
    count = type(model).num_parameters(model, only_trainable, *args, **kwargs)
    for layer in model.modules():
        if isinstance(layer, Quantized) and not only_trainable:
            held = sum(tensor.numel() for tensor in layer.tensors.values())
            count += layer.out_features * layer.in_features - held
    return count


def _save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    file = Path(save_directory, "config.json")
    before = file.stat().st_mtime_ns if file.exists() else None
    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    is_first = not (torch.distributed.is_initialized() and torch.distributed.get_rank())
    is_written = file.exists() and file.stat().st_mtime_ns != before  # not for adapters alone
    if is_first and is_written and _holds(model, Quantized):
        entry = DIFFUSERS_ENTRY if _is_diffusers(model) else TRANSFORMERS_ENTRY
        write_text(file, json.dumps(json.loads(file.read_bytes()) | entry, indent=2) + "\n")
    return result


class _StateDict(OrderedDict[str, Any]):
    """Answers a LoRA loader that looks up a `weight` of quanto's, which has only its parts here.

    A real entry would keep quanto itself from loading the rest.
    """

    unlisted: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.unlisted[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.unlisted

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_metadata": getattr(self, "_metadata", None)}
        return OrderedDict, (), state, None, iter(self.items())

    def copy(self) -> Any:
        return OrderedDict(self)


def _state_dict(model: Any, *args: Any, **kwargs: Any) -> Any:
    plain = type(model).state_dict(model, *args, **kwargs)
    if args or kwargs:
        return plain
    state = _StateDict(plain)
    vars(state).update(vars(plain))
    state.unlisted = {
        f"{name}.weight": placeholder((layer.in_features,), layer.float_dtype)
        for name, layer in model.named_modules()
        if isinstance(layer, LibraryLinear)
    }
    return state
