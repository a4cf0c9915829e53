"""How config.json describes the quantized layers, so that they can be built before they load."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError, field_validator
from torch import Tensor, nn

from narrowlab.convert.checkpoint.contents import documented_tensors, join
from narrowlab.formats.base import Format, Layout, Shape, Slot, Tensors
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.owner import quantized_layers, tied_layers
from narrowlab.nn.quantized import Quantized
from narrowlab.results.wording import first_problem

VERSION = 1


class Part(BaseModel):
    shape: tuple[NonNegativeInt, ...]
    dtype: str

    @field_validator("dtype")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"torch has no dtype {name!r}")
        return name


class Manifest(BaseModel):
    version: Literal[1] = 1
    layers: dict[str, str]  # the format of each
    tied: dict[str, str] = {}  # the layer under whose name the tensors of each are stored
    tensors: dict[str, dict[str, Part]] = {}  # only where format and shape do not give them

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        matrices = quantized_layers(model)
        formats = {name: matrix.format.name for name, matrix in matrices.items()}
        self = cls(layers=formats, tied=tied_layers(matrices))
        for name, matrix in matrices.items():
            held = {key: Slot(tuple(one.shape), one.dtype) for key, one in parts(matrix).items()}
            if held != _usual(matrix.format, (matrix.out_features, matrix.in_features)):
                self.tensors[name] = {
                    key: Part(shape=shape, dtype=str(dtype).removeprefix("torch."))
                    for key, (shape, dtype) in held.items()
                }
        return self

    @classmethod
    def read(cls, fields: dict[str, Any], file: Path) -> Self:
        if isinstance(version := fields["version"], int) and version > VERSION:
            raise ValueError(
                f"cannot load {file}: its quantization_config has version {version}, and this "
                f"narrowlab reads up to {VERSION}; upgrade narrowlab"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ValueError(
                f"cannot load {file}: its quantization_config is damaged ({first_problem(error)})"
            ) from None

    def layout(self, name: str, format: Format, shape: Shape) -> Layout:
        """The `parts` of the layer `name`."""
        if name not in self.tensors:
            return _usual(format, shape)
        listed = self.tensors[name].items()
        return {key: Slot(part.shape, getattr(torch, part.dtype)) for key, part in listed}


def _usual(format: Format, shape: Shape) -> Layout:
    layout = format.layout(format.padded(shape)) or {}
    return {format.prefix + key: slot for key, slot in layout.items()}


def parts(matrix: Quantized) -> Tensors:
    """The plain tensors that hold a weight, by their names within the layer."""
    if isinstance(matrix, QuantLinear):
        return {matrix.format.prefix + key: one for key, one in documented_tensors(matrix).items()}
    return flatten({key: one for key, one in matrix.state_dict().items() if key != "bias"})


def flatten(state: Tensors) -> Tensors:
    """Each of torchao's tensors as those inside it, which safetensors can hold."""
    flat: Tensors = {}
    for name, tensor in state.items():
        if hasattr(tensor, "__tensor_flatten__"):
            inner = tensor.__tensor_flatten__()[0]
            flat |= flatten({join(name, key): getattr(tensor, key) for key in inner})
        else:
            flat[name] = tensor
    return flat


def unflatten(name: str, like: Any, flat: Tensors) -> Tensor:
    """What `flatten` was given under `name`, which has the structure of `like`."""
    if not hasattr(like, "__tensor_flatten__"):
        return flat[name]
    keys, context = like.__tensor_flatten__()
    inner = {key: unflatten(join(name, key), getattr(like, key), flat) for key in keys}
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())
