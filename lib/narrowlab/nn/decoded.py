"""Quantized layers as dense ones again."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.nn.convolution import MATRIX, QuantConv2d, matrix_of
from narrowlab.nn.dense import is_conv1d_class, swap_class

OWN_ATTRIBUTES = ("format", "float_dtype", "input_format", "dense_class", "_names", "_shape")


def make_dense(layer: Any) -> None:
    """Give each quantized layer in `layer` its old class and its decoded weight, frozen."""
    if matrix_of(layer) is None:
        for child in layer.children():
            make_dense(child)
        return
    weight, kind = _weight(layer, None), layer.dense_class
    if isinstance(layer, QuantConv2d):
        del layer._modules[MATRIX]
    else:
        layer.drop_tensors()
    swap_class(layer, kind)
    for name in OWN_ATTRIBUTES:
        vars(layer).pop(name, None)
    weight = weight.T.contiguous() if is_conv1d_class(kind) else weight
    layer._parameters = {"weight": nn.Parameter(weight, False)} | layer._parameters


def dense_stand_in(layer: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A plain layer with a copy of the decoded weight and the very bias, for code to work on."""
    stand_in = copy(layer)
    stand_in.__class__ = nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear
    weight = nn.Parameter(_weight(layer, dtype), requires_grad=False)
    stand_in._parameters = {"weight": weight, "bias": layer._parameters.get("bias")}
    return stand_in


def _weight(layer: nn.Module, dtype: torch.dtype | None) -> Tensor:
    matrix = matrix_of(layer)
    assert matrix is not None
    with torch.inference_mode(False), torch.no_grad():
        rows = matrix.decode(dtype).contiguous()
    return rows.view(layer.filter_shape) if isinstance(layer, QuantConv2d) else rows
