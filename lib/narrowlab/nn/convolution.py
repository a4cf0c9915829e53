"""A `Conv2d` whose weight is stored in a format. This saves memory, and never time."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from narrowlab.nn.dense import is_linear, swap_class, weight_of
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.weight import DecodedWeight

MATRIX = "matrix"


class QuantConv2d(nn.Conv2d):
    """Its filters are the rows of `matrix`, a quantized linear layer that is only ever decoded.

    The convolution itself runs in floats, so activations are not quantized in any format.
    """

    matrix: nn.Linear

    @classmethod
    def adopt(cls, layer: nn.Module, matrix: nn.Module) -> None:
        del layer._parameters["weight"]
        swap_class(layer, cls)
        layer.add_module(MATRIX, matrix)
        layer.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._decode(), self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Decoded when used. Writing to it quantizes again."""
        if torch.compiler.is_compiling():
            return self._decode()
        rows = self.matrix.weight
        like = torch.empty(self._shape, dtype=rows.dtype, device="meta")
        return DecodedWeight(like, rows.device, self._decode, self._rewrite)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rewrite(value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, decoded on each call"

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _decode(self) -> Tensor:
        matrix = self.matrix
        rows = matrix._decode() if isinstance(matrix, QuantLinear) else matrix.weight.dequantize()
        return rows.reshape(self._shape)

    def _rewrite(self, weight: Any) -> None:
        if not isinstance(self.matrix, QuantLinear):
            raise RuntimeError("a convolution in another library's format cannot be written to")
        if not isinstance(weight, Tensor) or weight.shape != self._shape:
            raise ValueError(f"the new weight must be a tensor of shape {self._shape}")
        cast(Any, self.matrix).weight = weight.flatten(1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            self._rewrite(state.pop(prefix + "weight"))
            state.update(self.matrix.state_dict(prefix=f"{prefix}{MATRIX}."))
        super()._load_from_state_dict(state, prefix, *rest)


def has_matrix(module: nn.Module, convolutions: bool) -> bool:
    """Whether `module` is a linear layer or, with `convolutions`, a Conv2d that is still dense."""
    if isinstance(module, nn.Conv2d):
        return convolutions and not isinstance(module, QuantConv2d)
    return is_linear(module)


def filter_matrix(layer: nn.Conv2d) -> nn.Linear:
    """A linear layer over the filters of `layer`, which is left as it is."""
    rows = weight_of(layer)
    matrix = nn.Linear(rows.shape[1], rows.shape[0], bias=False, device="meta")
    matrix.weight = nn.Parameter(rows, requires_grad=False)
    return matrix
