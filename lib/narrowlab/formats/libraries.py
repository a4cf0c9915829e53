"""torchao's and optimum-quanto's formats, run by the libraries themselves."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from narrowlab.formats.base import Shape
from narrowlab.results.wording import describe
from narrowlab.runtime.device import synchronize


@dataclass(frozen=True)
class Library:
    name: str
    library: str
    apply: Callable[[str, nn.Linear], None]
    operand_bits: int = 16
    multiple: int = 1  # of both N and K

    def why_not(self, shape: Shape) -> str | None:
        if any(size % self.multiple for size in shape):
            return f"{self.name} needs N and K divisible by {self.multiple}, got {shape}"
        return None

    def padded(self, shape: Shape) -> Shape:
        return shape

    def builds_on(self, device: torch.device) -> bool:
        """Whether its first use there compiles a C++ or CUDA extension, which takes minutes."""
        return self.name == "qint4" or (self.name == "qfloat8" and device.type == "cuda")

    def convert(self, layer: nn.Linear) -> None:
        self.apply(self.name, layer)
        layer.requires_grad_(False)
        if not is_library_weight(layer.weight):  # both libraries can decline in silence
            raise RuntimeError(f"{self.library} left the layer unchanged")

    def sample(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> nn.Linear:
        """A converted layer of random weights, made without touching the global generator."""
        layer = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        layer.weight = nn.Parameter(weight.to(device, dtype), requires_grad=False)
        self.convert(layer)
        return layer


def is_library_weight(weight: Any) -> bool:
    return hasattr(weight, "__tensor_flatten__")


@cache
def why_unavailable(format: Library, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the format cannot run here, found by a real forward pass."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            layer = format.sample((256, 256), device, dtype)
            layer(torch.ones(128, 256, device=device, dtype=dtype))
        synchronize(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{format.library} cannot run {format.name} on {device.type}: {describe(error)}"
    return None


def _torchao(name: str, layer: nn.Linear) -> None:
    from torchao import quantization as ao

    if name.startswith("nvfp4"):
        from torchao.prototype.mx_formats import NVFP4DynamicActivationNVFP4WeightConfig

        config = NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=name == "nvfp4_triton")
    else:
        kind, options = {
            "float8": (ao.Float8WeightOnlyConfig, {}),
            "fp8": (ao.Float8DynamicActivationFloat8WeightConfig, {"granularity": ao.PerTensor()}),
            "fp8_row": (ao.Float8DynamicActivationFloat8WeightConfig, {"granularity": ao.PerRow()}),
            "int8": (ao.Int8DynamicActivationInt8WeightConfig, {}),
        }[name]
        # The default would switch on minutes of autotuning, for every later compile too.
        config = kind(set_inductor_config=False, **options)
    ao.quantize_(layer, config)


def _quanto(name: str, layer: nn.Linear) -> None:
    # quanto builds extensions with ninja, which is off the PATH unless the venv is activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    resolve_name("narrowlab.integrations.quanto:convert")(name, layer)


LIBRARY_FORMATS = (
    Library("float8", "torchao", _torchao),
    Library("fp8", "torchao", _torchao, operand_bits=8, multiple=16),
    Library("fp8_row", "torchao", _torchao, operand_bits=8, multiple=16),
    Library("int8", "torchao", _torchao, operand_bits=8, multiple=8),
    Library("nvfp4_cutlass", "torchao", _torchao, operand_bits=4, multiple=16),
    Library("nvfp4_triton", "torchao", _torchao, operand_bits=4, multiple=16),
    Library("qfloat8", "optimum-quanto", _quanto),
    Library("qint8", "optimum-quanto", _quanto),
    Library("qint4", "optimum-quanto", _quanto),
)
