"""Converting a model in place."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from narrowlab.convert.calibration import calibrate
from narrowlab.convert.calibration.grids import has_grid
from narrowlab.convert.patterns import Patterns
from narrowlab.convert.planning import Planner, Step, expect_module
from narrowlab.formats.base import Format, Tensors
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import BF16
from narrowlab.nn.decoded import make_dense
from narrowlab.nn.dense import shape_of, weight_of
from narrowlab.nn.embedding import owner_class
from narrowlab.nn.experts import attach
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.owner import matrix_of, rows_as_linear
from narrowlab.nn.quantized import encode, is_finite
from narrowlab.nn.stacks import Stacked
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
    embeddings: bool = False,
    formats: Iterable[Any] = (),
    calibration: Any = None,
    calibration_device: torch.device | str | None = None,
) -> Model:
    """Convert the linear layers and experts of `model` in place, freeze them, and return it.

    `format` is a name, a format object, a mapping from layer patterns to either, or the path of a
    recipe; `formats` are the objects for any of your own that the recipe names. `include` and
    `exclude` are glob patterns over the components of layer names. Layers with fewer than
    `min_features` inputs or outputs stay as they are. With `convolutions`, the weights of
    `nn.Conv2d` are stored in the format too, and decoded on each call. With `embeddings`, so are
    those of `nn.Embedding`, which a tied head then shares. `plan` shows the outcome beforehand.
    Layers that already have their format are left alone.

    Each weight takes its nearest code, unless there is a `calibration`: batches of what the model
    takes, each a tensor or a tuple or dict of arguments, or a function that runs the model. The
    codes then keep the model's outputs on such inputs close. With `calibration_device`, that work
    is done there, one block at a time, and the model stays where it is.
    """
    wanted = include, exclude, min_features, convolutions
    steps = Planner(model, format, *wanted, formats, embeddings).steps()
    chosen = to_convert(steps)
    for step in chosen:
        check_weight(step)
    if calibration is not None:
        stored = _calibrated(model, chosen, calibration, calibration_device)
    elif calibration_device is None:
        stored = {}
    else:
        raise ValueError("calibration_device has no use without calibration")
    for done, step in enumerate(chosen):
        try:
            carry_out(step, tensors=stored.pop(step.module, None))
        except BaseException as error:
            error.add_note(f"while converting {step.label}; {done} layers before it are converted")
            adapt(model)
            raise
    adapt(model)
    warn_of_skips(steps)
    return model


def _calibrated(
    model: nn.Module, chosen: list[Step], calibration: Any, device: torch.device | str | None
) -> dict[nn.Module, Tensors]:
    """The tensors of the layers that can be calibrated. A warning names the others."""
    if not chosen:
        warnings.warn("nothing was calibrated: the layers are quantized already", stacklevel=3)
        return {}
    reasons = {step.module: _why_not_calibrated(step, chosen) for step in chosen}
    if not (able := [step for step in chosen if not reasons[step.module]]):
        raise ValueError(f"no layer can be calibrated: {reasons[chosen[0].module]}")
    device = None if device is None else torch.device(device)
    stored, idle = calibrate(model, able, calibration, device)
    if not stored:
        raise ValueError("the calibration batches reach no layer; nothing was converted")
    if rest := [
        replace(step, reason=reasons[step.module] or "the batches never reach it")
        for step in chosen
        if step.module not in stored and step.format is not BF16
    ]:
        warnings.warn(f"rounded to nearest, not calibrated: {_by_reason(rest)}", stacklevel=3)
    if count := sum(idle.values()):
        where = few(f"{number} in {name or 'the layer'}" for name, number in idle.items() if number)
        warnings.warn(
            f"rounded to nearest, not calibrated: {count} of the experts, which the batches never "
            f"reach ({where})",
            stacklevel=3,
        )
    return stored


def _why_not_calibrated(step: Step, chosen: list[Step]) -> str | None:
    if step.format and not has_grid(step.format):
        return f"{step.format.name} chooses its own codes"
    is_tied = step.tied_to is not None or any(one.tied_to is step.module for one in chosen)
    return "its rows are looked up" if is_tied or isinstance(step.module, nn.Embedding) else None


def to_convert(steps: list[Step]) -> list[Step]:
    chosen = [step for step in steps if step.format and not step.reason]
    if not chosen and not any(step.is_done for step in steps):
        raise ValueError(f"no layer can be converted: {_by_reason(steps) or 'there is none'}")
    return chosen


def warn_of_skips(steps: list[Step]) -> None:
    if surprises := [step for step in steps if step.reason and not step.expected]:
        warnings.warn(f"left unquantized: {_by_reason(surprises)}", stacklevel=3)


def carry_out(step: Step, sliced: bool = False, tensors: Tensors | None = None) -> None:
    """`tensors` are calibrated ones."""
    assert step.format is not None
    if step.tied_to is None:
        sliced |= isinstance(step.module, Stacked)
        tensors = tensors or encode(step.format, weight_of(step.module), step.is_joined, sliced)
        install(step.module, step.format, tensors)
    else:
        share(step.module, step.tied_to)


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
    install(layer, format, encode(format, weight_of(layer)))


def install(
    layer: nn.Module, format: Format, tensors: Tensors, dtype: torch.dtype | None = None
) -> None:
    """Make `layer` one that holds `tensors`. It decodes to `dtype`, by default its weight's."""
    owner, matrix = owner_class(layer), matrix_of(layer)
    target = matrix or (rows_as_linear(layer) if owner else layer)
    kind = LibraryLinear if isinstance(format, Library) else QuantLinear
    kind.adopt(
        target, format, tensors, shape_of(target), dtype or cast(Tensor, target.weight).dtype
    )
    attach(target)
    if owner and not matrix:
        owner.adopt(layer, target)


def share(layer: nn.Module, source: nn.Module) -> None:
    """Tie the weight of `layer` to that of `source`, which is in one of our formats."""
    theirs: Any = matrix_of(source)
    install(layer, theirs.format, theirs.tensors, theirs.float_dtype)
    cast(QuantLinear, matrix_of(layer)).tie(theirs)


def check_weight(step: Step) -> None:
    weight = cast(Tensor, step.module.weight)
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
