"""A `Conv2d` whose weight is stored in a format. This saves memory, and never time."""

from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.nn import stored
from narrowlab.nn.dense import is_linear, swap_class, weight_of
from narrowlab.nn.linear import Filters, QuantLinear
from narrowlab.nn.quantized import Quantized, expect_weight
from narrowlab.nn.weight import DecodedWeight

MATRIX = "matrix"


class QuantConv2d(nn.Conv2d):
    """Its filters are the rows of `matrix`, a quantized linear layer that is only ever decoded.

    The convolution itself runs in floats, so activations are not quantized in any format.
    """

    matrix: Quantized
    dense_class: type[nn.Module] = nn.Conv2d  # what it was

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """PEFT calls a layer's class to make an adapter's convolutions, which must be dense."""
        return nn.Conv2d(*args, **kwargs) if args or kwargs else super().__new__(cls)

    @classmethod
    def adopt(cls, layer: nn.Module, matrix: nn.Module) -> None:
        del layer._parameters["weight"]
        vars(layer)["dense_class"] = type(layer)
        swap_class(layer, cls)
        layer.add_module(MATRIX, _as_filters(matrix))
        layer.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._decode(), self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Decoded when used. Writing to it quantizes again."""
        if torch.compiler.is_compiling():
            return self._decode()
        like = torch.empty(self.filter_shape, dtype=self.matrix.float_dtype, device="meta")
        return DecodedWeight(like, self.matrix.device, self._decode, self._rewrite)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rewrite(value)
        elif name != MATRIX:  # which PEFT's "all-linear" would take for a linear layer, and wrap
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _as_filters(self.matrix)  # in the first release it was a plain layer

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, decoded on each call"

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _decode(self) -> Tensor:
        return self.matrix().reshape(self.filter_shape)

    def _rewrite(self, weight: Any) -> None:
        if not (isinstance(weight, DecodedWeight) and weight.read == self._decode):
            self.matrix.write(expect_weight(weight, self.filter_shape).flatten(1))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        destination[prefix + "weight"] = stored.placeholder(
            self.filter_shape[1:], self.weight.dtype
        )
        super()._save_to_state_dict(destination, prefix, *rest)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (dense := stored.take_weight(state, prefix)) is not None:
            self.matrix.rewrite(expect_weight(dense, self.filter_shape).flatten(1))
            state.update(self.matrix.state_dict(prefix=f"{prefix}{MATRIX}."))
        super()._load_from_state_dict(state, prefix, *rest)


def _as_filters(matrix: nn.Module) -> nn.Module:
    if isinstance(matrix, QuantLinear):
        swap_class(matrix, Filters)
    return matrix


def matrix_of(module: object) -> Quantized | None:
    """The layer that holds the weight of `module`, if that is quantized."""
    matrix = module.matrix if isinstance(module, QuantConv2d) else module
    return matrix if isinstance(matrix, Quantized) else None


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
