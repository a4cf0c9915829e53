"""torchao's formats. It is imported at first use, since that takes seconds."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from narrowlab.formats.libraries import Library


@dataclass(frozen=True)
class Torchao(Library):
    library = "torchao"
    config: str = ""  # the name of a class in torchao.quantization
    granularity: str | None = None  # likewise

    def apply(self, layer: nn.Linear) -> None:
        from torchao.quantization import quantize_

        quantize_(layer, self._config())

    def _config(self) -> Any:
        from torchao import quantization as ao

        options = {"granularity": getattr(ao, self.granularity)()} if self.granularity else {}
        # The default would switch on minutes of autotuning, for every later compile too.
        return getattr(ao, self.config)(set_inductor_config=False, **options)


@dataclass(frozen=True)
class TorchaoNvfp4(Torchao):
    uses_mslk: bool = False  # whose Triton kernel then quantizes the activations

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if self.uses_mslk and not find_spec("mslk"):
            return f"torchao cannot run {self.name} without mslk, which is not installed"
        return super().why_unavailable(device, dtype)

    def _config(self) -> Any:
        from torchao.prototype.mx_formats import NVFP4DynamicActivationNVFP4WeightConfig

        return NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=self.uses_mslk)


_FP8 = "Float8DynamicActivationFloat8WeightConfig"
FORMATS = (
    Torchao("float8", config="Float8WeightOnlyConfig"),
    Torchao("fp8", bits=8, multiple=16, config=_FP8, granularity="PerTensor"),
    Torchao("fp8_row", bits=8, multiple=16, config=_FP8, granularity="PerRow"),
    Torchao("int8", bits=8, multiple=8, config="Int8DynamicActivationInt8WeightConfig"),
    TorchaoNvfp4("nvfp4_cutlass", bits=4, multiple=16),
    TorchaoNvfp4("nvfp4_triton", bits=4, multiple=16, uses_mslk=True),
)
