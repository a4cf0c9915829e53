"""The methods of transformers' and diffusers' models that would misread quantized layers."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from narrowlab.convert.quantize import dequantize
from narrowlab.integrations import peft, projections
from narrowlab.integrations.override import override
from narrowlab.integrations.pretrained.saving import save_pretrained
from narrowlab.integrations.pretrained.settings import Method, is_ours
from narrowlab.integrations.pretrained.ties import retie
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.owner import quantized_layers, tied_layers
from narrowlab.nn.quantized import Quantized
from narrowlab.nn.stored import placeholder

ENTRY = "quantization_config"
MARKS = "hf_quantizer", "quantization_method", "is_quantized"  # that `from_pretrained` leaves


def adapt(model: nn.Module) -> None:
    """Called whenever layers of `model` have been converted, in either direction."""
    peft.adapt(model)
    projections.adapt(model)
    for module in model.modules():
        if _is_diffusers(module):
            override(module, _holds(module, LibraryLinear), state_dict=_state_dict)
        elif _is(module, "transformers.modeling_utils", "PreTrainedModel"):
            retie(module)
            entry = vars(module.config).get(ENTRY)  # a skeleton's, made from another's config.json
            if isinstance(entry, dict) and _holds(module, Quantized) and not is_ours(entry):
                del vars(module.config)[ENTRY]
        else:
            continue
        wanted = _holds(module, Quantized)
        override(module, wanted, num_parameters=_num_parameters, save_pretrained=save_pretrained)
        override(module, wanted, dequantize=_dequantize)
    if not _holds(model, Quantized):
        for module in model.modules():
            _forget(module)


def _forget(model: Any) -> None:
    """Make it a model that was never quantized, to the libraries."""
    if vars(model).get("quantization_method") == Method.NARROWLAB:
        for name in MARKS:
            vars(model).pop(name, None)
    if _is_diffusers(model) and is_ours(vars(model).get("_internal_dict", {}).get(ENTRY)):
        config = model._internal_dict
        vars(model)["_internal_dict"] = type(config)({k: config[k] for k in config if k != ENTRY})
    elif _is(model, "transformers.modeling_utils", "PreTrainedModel"):
        fields = vars(model.config)
        if is_ours(fields.get(ENTRY)) or ENTRY not in fields:
            for name in (ENTRY, "_is_quantized"):
                fields.pop(name, None)


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    dequantize(model)
    return model if dtype is None else model.to(dtype)


def _is(module: nn.Module, home: str, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(home), kind, ()))


def _is_diffusers(module: nn.Module) -> bool:
    return _is(module, "diffusers.models.modeling_utils", "ModelMixin")


def _holds(model: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Of the dense model: neither two codes a byte nor their scales change how many there are."""
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    layers = {} if only_trainable else quantized_layers(model)
    for name in layers.keys() - tied_layers(layers):
        layer = layers[name]
        count -= sum(tensor.numel() for tensor in layer.tensors.values())
        if not (exclude_embeddings and isinstance(model.get_submodule(name), nn.Embedding)):
            count += layer.out_features * layer.in_features
    return count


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
