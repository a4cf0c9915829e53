"""Converted, fused and compiled variants of a denoiser, which itself is never changed."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from narrowlab.bench import executed
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines.parameters import Parameters
from narrowlab.bench.runner import Skipped
from narrowlab.convert.quantize import convert_layer
from narrowlab.formats.libraries import Library, why_unavailable
from narrowlab.formats.registry import AnyFormat
from narrowlab.integrations.fusion import fuse
from narrowlab.nn.convolution import has_matrix
from narrowlab.nn.dense import shape_of, weight_of, why_not_plain


def shared_layers(model: nn.Module, parameters: Parameters) -> list[str]:
    """The layers that all the formats can take, so that each converts the same ones."""
    shapes = {
        name: shape_of(layer)
        for name, layer in model.named_modules()
        if has_matrix(layer, parameters.convolutions) and not why_not_plain(layer)
    }
    if not (names := [name for name in shapes if min(shapes[name]) >= parameters.min_features]):
        widest = max(map(min, shapes.values()), default=0)
        raise ParameterError(f"min_features: no layer is that wide; try {widest} or less")
    for format in parameters.formats:
        # One that takes none of them is skipped, and must not leave the others with nothing.
        names = [name for name in names if not format.why_not(shapes[name])] or names
    return names


def twin(model: nn.Module) -> nn.Module:
    """New modules that hold the same tensors."""
    return deepcopy(model, {id(one): one for one in (*model.parameters(), *model.buffers())})


def converted(dense: nn.Module, format: AnyFormat, names: list[str]) -> nn.Module:
    model = twin(dense)
    layers = [model.get_submodule(name) for name in names]
    reasons = [format.why_not(shape_of(layer)) for layer in layers]
    if isinstance(format, Library):
        weight = weight_of(layers[0])
        reasons.append(why_unavailable(format, weight.device, weight.dtype))
    if reason := next(filter(None, reasons), None):
        raise Skipped(reason)
    for layer in layers:
        convert_layer(layer, format)
    return model


def fused(model: nn.Module) -> nn.Module:
    return fuse(twin(model))


def compiled(model: nn.Module) -> nn.Module:
    """Each repeated block is one graph, as with diffusers' `compile_repeated_blocks`.

    That method would let contenders share their guards and their limit on recompiles.
    """
    kinds, model = getattr(model, "_repeated_blocks", None) or (), twin(model)
    if not (blocks := [one for one in model.modules() if type(one).__name__ in kinds]):
        raise Skipped(f"{type(model).__name__} names no repeated blocks to compile")
    graph = executed.compiled()

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return graph(_apply, (type(block).forward, (block, *args), kwargs))

    for block in blocks:
        block.forward = partial(forward, block)
    return model


def _apply(call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> Any:
    function, args, kwargs = call
    return function(*args, **kwargs)
