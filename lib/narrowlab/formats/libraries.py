"""Formats that another library stores and multiplies. `integrations/` defines each of them."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.results.wording import describe
from narrowlab.runtime.device import synchronize


@dataclass(frozen=True)
class Library(Format):
    """Its one stored tensor, `weight`, is of the library's own tensor class."""

    library: ClassVar[str]
    layer_class: ClassVar[str] = "narrowlab.nn.library:LibraryLinear"
    name: str
    bits: int = 16  # of the operands
    multiple: int = 1  # of both N and K
    compiles_for: tuple[str, ...] = ()  # kinds of device

    @abstractmethod
    def apply(self, layer: nn.Linear) -> None:
        """Have the library quantize a dense layer of the caller's."""

    @property
    def operand_bits(self) -> int:
        return self.bits

    def builds_on(self, device: torch.device) -> bool:
        """Whether its first use there compiles a C++ or CUDA extension, which takes minutes."""
        return device.type in self.compiles_for

    def why_not(self, shape: Shape) -> str | None:
        if any(size % self.multiple for size in shape):
            return f"{self.name} needs N and K divisible by {self.multiple}, got {shape}"
        return None

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return _why_it_fails(self, device, dtype)

    def quantize(self, weight: Tensor) -> Tensors:
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        self.apply(layer)
        if not is_library_weight(layer.weight):  # both libraries can decline in silence
            raise RuntimeError(f"{self.library} left the layer unchanged")
        return {"weight": layer.weight.requires_grad_(False)}

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        return tensors["weight"].dequantize()

    def linear(self, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape) -> Tensor:
        return functional.linear(x, tensors["weight"], bias)


def is_library_weight(weight: Any) -> bool:
    return hasattr(weight, "__tensor_flatten__")


def why_unavailable(format: Format, device: torch.device, dtype: torch.dtype) -> str | None:
    return format.why_unavailable(device, dtype)


@cache
def _why_it_fails(format: Library, device: torch.device, dtype: torch.dtype) -> str | None:
    """Found by a real forward pass, which leaves the global generator alone."""
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            x = torch.ones(128, 256, device=device, dtype=dtype)
            format.linear(x, format.quantize(weight.to(x)), None, (256, 256))
        synchronize(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{format.library} cannot run {format.name} on {device.type}: {describe(error)}"
    return None
