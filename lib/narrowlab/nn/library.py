"""A layer in a library's format, which runs just as the library would run it."""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Format, Tensors
from narrowlab.nn.quantized import Quantized, encode


class _NoGradient(torch.autograd.Function):
    """torchao cuts the graph where it quantizes an input, so earlier layers would train wrongly."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, format: Format) -> Tensor:
        ctx.format = format.name
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        raise RuntimeError(f"{ctx.format} has no input gradient; train on convrot8 instead")


class LibraryLinear(Quantized):
    """Its `weight` is the library's tensor."""

    @staticmethod
    def _class_for(layer: nn.Module, format: Any, *_: Any) -> type[nn.Module]:
        return resolve_name(format.layer_class)

    def forward(self, input: Tensor | None = None) -> Tensor:
        """With no input it decodes, which is how a convolution gets its filters."""
        if input is None:
            return self.decode()
        y = functional.linear(input, self.weight, self.bias)
        if input.requires_grad and self.format.operand_bits < 16 and torch.is_grad_enabled():
            return y if torch.compiler.is_compiling() else _NoGradient.apply(y, input, self.format)
        return y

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
