"""Converting a model in place."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any, TypeVar

from torch import nn

from narrowlab.convert.patterns import Patterns
from narrowlab.convert.planning import Planner, Step, expect_module
from narrowlab.formats.base import Format
from narrowlab.formats.libraries import Library
from narrowlab.nn.convolution import QuantConv2d, filter_matrix, matrix_of
from narrowlab.nn.decoded import make_dense
from narrowlab.nn.dense import shape_of, weight_of
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.quantized import encode, is_finite
from narrowlab.results.wording import few

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    format: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    min_features: int = 0,
    *,
    convolutions: bool = False,
    formats: Iterable[Any] = (),
) -> Model:
    """Convert the linear layers of `model` in place, freeze them, and return it.

    `format` is a name, a format object, a mapping from layer patterns to either, or the path of a
    recipe; `formats` are the objects for any of your own that the recipe names. `include` and
    `exclude` are glob patterns over the components of layer names. Layers with fewer than
    `min_features` inputs or outputs stay as they are. With `convolutions`, the weights of
    `nn.Conv2d` are stored in the format too, and decoded on each call. `plan` shows the outcome
    beforehand. Layers that already have their format are left alone.
    """
    steps = Planner(model, format, include, exclude, min_features, convolutions, formats).steps()
    chosen = [(step, step.format) for step in steps if step.format and not step.reason]
    if not chosen and not any(step.is_done for step in steps):
        raise ValueError(f"no layer can be converted: {_by_reason(steps) or 'there is none'}")
    for step, _ in chosen:
        _check_weight(step)
    for done, (step, its_format) in enumerate(chosen):
        try:
            convert_layer(step.module, its_format)
        except BaseException as error:
            error.add_note(f"while converting {step.label}; {done} layers before it are converted")
            adapt(model)
            raise
    adapt(model)
    if surprises := [step for step in steps if step.reason and not step.expected]:
        warnings.warn(f"left unquantized: {_by_reason(surprises)}", stacklevel=2)
    return model


def dequantize(model: Model) -> Model:
    """Give each quantized layer its old class and its decoded weight, frozen, and return `model`.

    The error of the format stays in the weights.
    """
    expect_module(model)
    matrices = {name: matrix_of(module) for name, module in model.named_modules()}
    for name, matrix in matrices.items():
        if matrix is not None and (matrix.offloader or matrix.why_absent()):
            raise ValueError(
                f"{name or 'the layer'} is offloaded, sharded or empty; dequantize before that"
            )
    make_dense(model)
    adapt(model)
    return model


def adapt(model: nn.Module) -> None:
    """Tell the libraries' classes in `model`. They stand on this layer, so are found by name."""
    resolve_name("narrowlab.integrations.huggingface:adapt")(model)


def convert_layer(layer: nn.Module, format: Format) -> None:
    if isinstance(layer, nn.Conv2d):
        convert_layer(matrix := filter_matrix(layer), format)
        QuantConv2d.adopt(layer, matrix)
    else:
        kind, weight = (
            LibraryLinear if isinstance(format, Library) else QuantLinear,
            weight_of(layer),
        )
        kind.adopt(layer, format, encode(format, weight), shape_of(layer), weight.dtype)


def _check_weight(step: Step) -> None:
    weight = weight_of(step.module)
    if weight.is_meta:
        raise ValueError(
            f"{step.label} has no weights, being offloaded or on the meta device; "
            "quantize before offloading, or fill a skeleton with nl.load"
        )
    if not is_finite(weight):
        raise ValueError(f"the weight of {step.label} holds NaN or infinity; nothing was converted")


def _by_reason(steps: list[Step]) -> str:
    names = defaultdict(list)
    for step in steps:
        names[step.reason].append(step.label)
    return "; ".join(f"{few(labels)} ({reason})" for reason, labels in names.items())
