"""A layer in a library's format, which runs just as the library would run it."""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Tensors
from narrowlab.nn.quantized import Quantized, encode


class LibraryLinear(Quantized):
    """Its `weight` is the library's tensor."""

    @staticmethod
    def _class_for(layer: nn.Module, format: Any, *_: Any) -> type[nn.Module]:
        return resolve_name(format.layer_class)

    def forward(self, input: Tensor | None = None) -> Tensor:
        """With no input it decodes, which is how a convolution gets its filters."""
        return self.decode() if input is None else functional.linear(input, self.weight, self.bias)

    @property
    def tensors(self) -> Tensors:
        return {"weight": self.weight}

    @property
    def float_dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.weight.dtype

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.weight.dequantize().to(dtype or self.float_dtype)

    def drop_tensors(self) -> None:
        del self._parameters["weight"]

    def _hold(self, tensors: Tensors) -> None:
        weight = nn.Parameter(tensors["weight"], requires_grad=False)
        self._parameters = {"weight": weight} | self._parameters

    def encode(self, weight: Tensor) -> Tensors:
        return encode(self.format, weight.to(self.float_dtype))
