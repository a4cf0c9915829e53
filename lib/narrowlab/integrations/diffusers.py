"""narrowlab as a quantization backend of diffusers. Importing this registers it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import CustomDtype
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from narrowlab.convert.quantize import adapt, dequantize
from narrowlab.integrations.pretrained.quantizing import Quantizing, refuse_disk
from narrowlab.integrations.pretrained.reloading import Reloading
from narrowlab.integrations.pretrained.settings import Method, Settings
from narrowlab.results.wording import few

__all__ = ["NarrowlabConfig"]

FOUR_BITS = (
    4.6 / 8
)  # the most bytes a value, scales included, that a device map counts as four bits


class NarrowlabConfig(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(..., quantization_config=...)`. It takes what `nl.quantize` takes."""


class NarrowlabQuantizer(DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True
    # These two are set only during a load.
    quantizing: Quantizing | None = None
    reloading: Reloading | None = None

    def __init__(self, quantization_config: Settings, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.files: tuple[str, ...] = ()
        self.loaded_keys: list[str] = []

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        self.files = tuple(checkpoint_files)
        self.loaded_keys = list(loaded_keys)  # diffusers keeps this very list
        return self.loaded_keys

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, keep_in_fp32_modules: Any = (), **kwargs: Any
    ) -> None:
        def is_kept(name: str) -> bool:
            return any(part in keep_in_fp32_modules for part in name.split("."))

        asked = self.quantization_config
        if asked.saved is None:
            self.pre_quantized = False  # `from_single_file` always says that it is
            self.quantizing = Quantizing(model, asked, is_kept, device_map)
        else:
            self.reloading = Reloading(
                model,
                asked.saved,
                self.files,
                lambda name: torch.float32 if is_kept(name) else None,
            )
            keys = self.loaded_keys
            keys[:] = [key for key in keys if key not in self.reloading.unused]

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if self.reloading and missing_keys:
            raise ValueError(f"cannot load {self.reloading.label}: it lacks {few(missing_keys)}")
        return missing_keys

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, Any]:
        """A device map is planned from dtypes, so each weight gets one of about its size."""
        if self.quantizing is None:
            return {}
        sizes = {name: self.quantizing.bytes_per_value(name) for name in self.quantizing.pending}
        return {
            name: CustomDtype.INT4 if size <= FOUR_BITS else torch.int8
            for name, size in sizes.items()
            if size < 2 * FOUR_BITS
        }

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        """Room for the scales that those dtypes leave out."""
        share = 0.5 / FOUR_BITS if self.quantizing else 1
        return {device: int(size * share) for device, size in max_memory.items()}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        if self.quantizing:
            return param_name in self.quantizing.pending
        return self.reloading is not None and param_name in self.reloading.awaited

    def create_quantized_param(
        self,
        model: Any,
        param_value: Tensor,
        param_name: str,
        target_device: Any,
        state_dict: dict[str, Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self.quantizing:
            self.quantizing.take(param_name, param_value.to(target_device))
        elif self.reloading:  # `param_value` has been cast, which rounds a scale
            path, _, key = param_name.rpartition(".")
            stored = nn.Parameter(state_dict[param_name].to(target_device), requires_grad=False)
            model.get_submodule(path)._parameters[key] = stored
            self.reloading.complete(self.reloading.awaited[param_name])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if loading := self.quantizing or self.reloading:
            loading.finish()
        self.quantizing = self.reloading = None
        self.loaded_keys = []
        adapt(model)
        model.register_to_config(quantization_config=self.quantization_config)
        return model

    def dequantize(self, model: Any) -> Any:
        return dequantize(model)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWLAB.value] = NarrowlabConfig
auto.AUTO_QUANTIZER_MAPPING[Method.NARROWLAB.value] = NarrowlabQuantizer
if find_spec("transformers"):  # `PipelineQuantizationConfig` wants a backend in both
    import_module("narrowlab.integrations.transformers")
