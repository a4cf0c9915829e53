"""Converting a model in place."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from narrowlab.convert.patterns import Patterns
from narrowlab.convert.planning import KEPT, Planner, Step
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import AnyFormat
from narrowlab.nn.convolution import QuantConv2d, filter_matrix
from narrowlab.nn.dense import as_linear, shape_of, weight_of
from narrowlab.nn.linear import QuantLinear, encode, is_finite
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
    beforehand.
    """
    steps = Planner(model, format, include, exclude, min_features, convolutions, formats).steps()
    chosen = [(step, step.format) for step in steps if step.format and not step.reason]
    if not chosen and not any(step.reason == KEPT for step in steps):
        raise ValueError(f"no layer can be converted: {_by_reason(steps) or 'there is none'}")
    for step, _ in chosen:
        _check_weight(step)
    for done, (step, its_format) in enumerate(chosen):
        try:
            convert_layer(step.module, its_format)
        except Exception as error:
            error.add_note(f"while converting {step.label}; {done} layers before it are converted")
            raise
    if surprises := [step for step in steps if step.reason and not step.expected]:
        warnings.warn(f"left unquantized: {_by_reason(surprises)}", stacklevel=2)
    return model


def convert_layer(layer: nn.Module, format: AnyFormat) -> None:
    if isinstance(layer, nn.Conv2d):
        convert_layer(matrix := filter_matrix(layer), format)
        QuantConv2d.adopt(layer, matrix)
    elif isinstance(format, Library):
        format.convert(as_linear(layer))
    else:
        weight = weight_of(layer)
        QuantLinear.adopt(layer, format, encode(format, weight), shape_of(layer), weight.dtype)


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
