"""A module that is not a linear layer, and keeps its weight in a quantized one."""

from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.nn import stored
from narrowlab.nn.dense import weight_of
from narrowlab.nn.forwards import swap_class
from narrowlab.nn.linear import Filters, QuantLinear
from narrowlab.nn.quantized import Quantized, expect_weight
from narrowlab.nn.weight import DecodedWeight

MATRIX = "matrix"


class MatrixOwner(nn.Module):
    """Its weight is the rows of `matrix`, a quantized linear layer that is only ever decoded."""

    matrix: Quantized
    dense_class: type[nn.Module]  # what it was

    @classmethod
    def class_for(cls, dense_class: type[nn.Module]) -> type[nn.Module]:
        return cls

    @classmethod
    def adopt(cls, layer: nn.Module, matrix: nn.Module) -> None:
        del layer._parameters["weight"]
        vars(layer)["dense_class"] = type(layer)
        swap_class(layer, cls.class_for(type(layer)))
        layer.add_module(MATRIX, _as_filters(matrix))
        layer.requires_grad_(False)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """Decoded when used. Writing to it quantizes again."""
        if torch.compiler.is_compiling():
            return self._decode()
        like = torch.empty(self.weight_shape, dtype=self.matrix.float_dtype, device="meta")
        return DecodedWeight(like, self.matrix.device, self._decode, self._rewrite)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rewrite(value)
        elif name != MATRIX:  # which PEFT's "all-linear" would take for a linear layer, and wrap
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _as_filters(self.matrix)  # in the first release it was a plain layer

    def _decode(self) -> Tensor:
        return self.matrix().reshape(self.weight_shape)

    def _rewrite(self, weight: Any) -> None:
        if not (isinstance(weight, DecodedWeight) and weight.read == self._decode):
            self.matrix.write(expect_weight(weight, self.weight_shape).flatten(1))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        destination[prefix + "weight"] = stored.placeholder(
            self.weight_shape[1:], self.weight.dtype
        )
        super()._save_to_state_dict(destination, prefix, *rest)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (dense := stored.take_weight(state, prefix)) is not None:
            self.matrix.rewrite(expect_weight(dense, self.weight_shape).flatten(1))
            state.update(self.matrix.state_dict(prefix=f"{prefix}{MATRIX}."))
        super()._load_from_state_dict(state, prefix, *rest)


def _as_filters(matrix: nn.Module) -> nn.Module:
    if isinstance(matrix, QuantLinear):
        swap_class(matrix, Filters)
    return matrix


def matrix_of(module: object) -> Quantized | None:
    """The layer that holds the weight of `module`, if that is quantized."""
    matrix = module.matrix if isinstance(module, MatrixOwner) else module
    return matrix if isinstance(matrix, Quantized) else None


def quantized_layers(model: nn.Module) -> dict[str, Quantized]:
    """What holds each quantized weight, by the name of the module whose weight it is."""
    owned = {one.matrix for one in model.modules() if isinstance(one, MatrixOwner)}
    found = ((name, matrix_of(one)) for name, one in model.named_modules() if one not in owned)
    return {name: matrix for name, matrix in found if matrix is not None}


def tied_layers(matrices: dict[str, Quantized]) -> dict[str, str]:
    """For each of `matrices` that holds the very tensors of an earlier one, that one's name."""
    first: dict[int, str] = {}
    held = {name: id(next(iter(matrix.tensors.values()))) for name, matrix in matrices.items()}
    return {name: first[key] for name, key in held.items() if first.setdefault(key, name) != name}


def rows_as_linear(layer: nn.Module) -> nn.Linear:
    """A linear layer over the rows of a convolution or an embedding, which is left as it is."""
    rows = weight_of(layer)
    matrix = nn.Linear(rows.shape[1], rows.shape[0], bias=False, device="meta")
    matrix.weight = nn.Parameter(rows, requires_grad=False)
    return matrix
