"""Quantized layers as dense ones again."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.nn.dense import is_conv1d_class
from narrowlab.nn.experts import detach
from narrowlab.nn.forwards import swap_class
from narrowlab.nn.linear import QuantStack
from narrowlab.nn.owner import MATRIX, MatrixOwner, matrix_of, quantized_layers, tied_layers

OWN_ATTRIBUTES = (
    "format",
    "float_dtype",
    "input_format",
    "dense_class",
    "_names",
    "_shape",
    "_by_row",
)


def make_dense(model: nn.Module) -> None:
    """Give each quantized layer in `model` its old class and its decoded weight, frozen."""
    matrices = quantized_layers(model)
    ties = tied_layers(matrices)
    for name in list(matrices):
        if isinstance(matrices.pop(name), QuantStack):  # whose codes are then freed
            owner, _, key = name.rpartition(".")
            detach(model.get_submodule(owner), key)
            continue
        tied = model.get_submodule(ties[name]).get_parameter("weight") if name in ties else None
        _make_dense(model.get_submodule(name), tied)


def _make_dense(layer: Any, tied: nn.Parameter | None) -> None:
    weight, kind = _weight(layer, None) if tied is None else tied, layer.dense_class
    if isinstance(layer, MatrixOwner):
        del layer._modules[MATRIX]
    else:
        layer.drop_tensors()
    swap_class(layer, kind)
    for name in OWN_ATTRIBUTES:
        vars(layer).pop(name, None)
    weight = weight.T.contiguous() if is_conv1d_class(kind) else weight
    layer._parameters = {
        "weight": nn.Parameter(weight, False) if tied is None else tied
    } | layer._parameters


def dense_stand_in(layer: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A plain layer with a copy of the decoded weight and the very bias, for code to work on."""
    stand_in = copy(layer)
    kinds = nn.Conv2d, nn.Embedding, nn.Linear
    stand_in.__class__ = next(kind for kind in kinds if isinstance(layer, kind))
    weight = nn.Parameter(_weight(layer, dtype), requires_grad=False)
    stand_in._parameters = {"weight": weight, "bias": layer._parameters.get("bias")}
    return stand_in


def _weight(layer: nn.Module, dtype: torch.dtype | None) -> Tensor:
    matrix = matrix_of(layer)
    assert matrix is not None
    with torch.inference_mode(False), torch.no_grad():
        rows = matrix.decode(dtype).contiguous()
    return rows.view(layer.weight_shape) if isinstance(layer, MatrixOwner) else rows
