"""Everything that can be known, or can go wrong, before anything is measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from narrowlab.bench.models import sources
from narrowlab.bench.models.budget import Extent
from narrowlab.bench.models.parameters import Parameters
from narrowlab.bench.models.task import Task
from narrowlab.bench.parameters import ParameterError
from narrowlab.convert.planning import Planner, declared_bytes
from narrowlab.formats.base import Shape
from narrowlab.formats.registry import BF16, AnyFormat
from narrowlab.nn.dense import shape_of
from narrowlab.nn.storage import resident_bytes


@dataclass
class Setup:
    parameters: Parameters
    load: Callable[[], Task]
    layers: dict[str, Shape]  # those that a recipe decides on
    timed: list[Shape]  # the distinct shapes of the linear ones


def prepare(parameters: Parameters) -> Setup:
    source = sources.find(parameters)
    wanted = parameters.include, parameters.exclude, parameters.min_features
    steps = Planner(source.skeleton, BF16, *wanted, parameters.convolutions).convertible()
    if not steps:
        raise ParameterError(
            "model: it has no layer to convert; check include, exclude, min_features and "
            "convolutions"
        )
    for step in steps if parameters.export else ():
        if not (isinstance(step.module, nn.Linear) and hasattr(source.skeleton, "tie_weights")):
            raise ParameterError(
                "export: compressed-tensors is for the nn.Linear layers of transformers' models, "
                f"and {step.label} is a {type(step.module).__name__} of "
                f"{type(source.skeleton).__name__}"
            )
    layers = {step.name: shape_of(step.module) for step in steps}
    before, dense = [step.bytes_before for step in steps], resident_bytes(source.skeleton)
    extent = Extent(sum(map(math.prod, layers.values())), dense - sum(before))
    sizes = [
        [_least_bytes(format, *layer) for layer in zip(layers.values(), before, strict=True)]
        for format in parameters.formats
    ]
    if all(map(all, sizes)):  # otherwise the recipe's own row says it
        least = sum(map(min, zip(*sizes, strict=True)))
        for budget in parameters.budget:
            if not budget.is_time and (reason := budget.why_unmet(least, extent)):
                raise ParameterError(f"budget: {reason}")
    # All contenders are resident at once, so that they can take turns.
    needed, memory = dense + sum(map(sum, sizes)), parameters.capacity.memory_bytes
    if needed > memory:
        name, hint = ("model", "a smaller one") if dense > memory else ("formats", "fewer formats")
        raise parameters.too_large(name, needed, memory, hint)
    source.fetch()
    linears = (layers[step.name] for step in steps if not isinstance(step.module, nn.Conv2d))
    return Setup(parameters, source.load, layers, list(dict.fromkeys(linears)))


def _least_bytes(format: AnyFormat, shape: Shape, dense_bytes: int) -> int:
    """0 if only converting can tell."""
    if format.why_not(shape):
        return dense_bytes
    return min(declared_bytes(format, shape) or 0, dense_bytes)
