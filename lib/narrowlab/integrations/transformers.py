"""narrowlab as a quantization backend of transformers. Importing this registers it."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowlab.convert.checkpoint.contents import join
from narrowlab.convert.quantize import adapt, dequantize
from narrowlab.integrations.override import override
from narrowlab.integrations.pretrained.quantizing import Quantizing, refuse_disk
from narrowlab.integrations.pretrained.reloading import Reloading
from narrowlab.integrations.pretrained.saving import GUARD, GUARD_TEXT
from narrowlab.integrations.pretrained.settings import Method, Settings
from narrowlab.nn.experts import QuantExperts

__all__ = ["NarrowlabConfig"]


class NarrowlabConfig(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(..., quantization_config=...)`. It takes what `nl.quantize` takes."""


class NarrowlabQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    # These three are set only during a load.
    quantizing: Quantizing | None = None
    reloading: Reloading | None = None
    failure: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before the files are looked for."""
        if getattr(config, GUARD, None) == GUARD_TEXT:
            delattr(config, GUARD)
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("narrowlab cannot shard a model as it loads; use device_map")
        return config

    update_tp_plan = update_attn_implementation  # that hook in transformers 5.17

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        kept = [glob.replace("*", ".*") for glob in model._get_dtype_plan(model.config.dtype)]

        def fp32(name: str) -> torch.dtype | None:
            return torch.float32 if any(re.search(pattern, name) for pattern in kept) else None

        asked = self.quantization_config
        with torch.device("cpu"):  # this is called under the meta device
            if asked.saved is not None:
                self.reloading = Reloading(model, asked.saved, checkpoint_files or (), fp32)
            else:
                self.pre_quantized = False  # a config alone may have been saved with dense weights
                self.quantizing = _plan_with_ties(model, asked, fp32, device_map)
        # No hook of a quantizer lies between reading the weights and tying and dispatching them.
        vars(model)["hf_quantizer"] = self
        override(model, True, mark_tied_weights_as_initialized=_after_reading)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self.quantizing is not None and param_name in self.quantizing.pending

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.quantizing and param_name in self.quantizing.pending:
            return self.quantizing.bytes_per_value(param_name)
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> torch.dtype | None:
        if self.reloading and converter.target_patterns[0] in self.reloading.awaited:
            return None  # scales keep the file's dtype
        return super().get_new_dtype(converter, param, dtype)

    def finish(self, model: Any, report: Any) -> None:
        if self.failure is not None:
            raise self.failure
        if self.quantizing:
            layers: list[Any] = self.quantizing.finish()
            report.missing_keys -= {step.weight_name for step in layers}
        else:
            assert self.reloading is not None
            self.reloading.finish()
            layers = list(self.reloading.layers.values())
            report.unexpected_keys -= self.reloading.unused
        self.quantizing = self.reloading = None
        for layer in layers:  # or transformers would fill them with random values
            _mark_as_loaded(layer.module, join(layer.name, "bias") in report.missing_keys)
        for module in model.modules():
            if isinstance(module, QuantExperts):  # a bias may have come after its stack
                module.requires_grad_(False)
        adapt(model)
        # What `finish` has tied, transformers need not compare: it ties what is missing.
        report.missing_keys |= {
            target
            for target, source in model.all_tied_weights_keys.items()
            if source not in report.missing_keys
            and model.get_parameter_or_buffer(target) is model.get_parameter_or_buffer(source)
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.quantizing or self.reloading:
            raise RuntimeError("narrowlab cannot finish loading in this version of transformers")
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize(model)
        return model if dtype is None else model.to(dtype)


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: NarrowlabQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Returns the tensors that it has not taken."""
        quantizing, left = self.quantizer.quantizing, {}
        assert quantizing is not None
        for name, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            try:
                if self.quantizer.failure is None and not (
                    name in quantizing.pending and quantizing.take(name, weight)
                ):
                    left[name] = value
            except Exception as error:  # transformers would log it, and raise one of its own
                self.quantizer.failure = error
        return left


def _mark_as_loaded(layer: Any, lacks_bias: bool) -> None:
    """What no file held is left for transformers to compute, as is the scale of Gemma's table."""
    for name, tensor in layer.named_parameters():
        tensor._is_hf_initialized = not (lacks_bias and name == "bias")
    for module in layer.modules():
        module._is_hf_initialized = not (lacks_bias or module._non_persistent_buffers_set)


def _plan_with_ties(model: Any, asked: Settings, fp32: Any, device_map: Any) -> Quantizing:
    """A skeleton is not tied until it has been loaded, and the plan must see what will be."""
    places = []
    for target, source in model.all_tied_weights_keys.items():
        path, _, key = target.rpartition(".")
        if key in (own := model.get_submodule(path)._parameters):
            places.append((own, key, own[key]))
            own[key] = model.get_parameter(source)
    quantizing = Quantizing(model, asked, lambda name: fp32(name) is not None, device_map)
    for own, key, untied in places:
        own[key] = untied
    return quantizing


def _after_reading(model: Any, report: Any) -> None:
    override(model, False, mark_tied_weights_as_initialized=_after_reading)
    model.hf_quantizer.finish(model, report)
    model.mark_tied_weights_as_initialized(report)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWLAB.value] = NarrowlabConfig
auto.AUTO_QUANTIZER_MAPPING[Method.NARROWLAB.value] = NarrowlabQuantizer
