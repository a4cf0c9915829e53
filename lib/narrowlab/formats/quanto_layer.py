"""quanto returns new modules. This lets a layer become one, keeping its identity and its hooks."""

from optimum import quanto
from torch import nn

from narrowlab.formats.linears import become


class _LinearFirst(nn.Linear):
    """Python lets an object change class only if the first bases match, and quanto's is a mixin."""


class QLinear(_LinearFirst, quanto.QLinear):  # type: ignore[misc]
    """quanto's layer, unchanged."""


def convert(name: str, layer: nn.Linear) -> None:
    converted = quanto.QLinear.from_module(layer, weights=quanto.qtypes[name])
    converted.freeze()
    become(layer, QLinear)
    vars(layer).update(
        {key: value for key, value in vars(converted).items() if key not in vars(layer)}
    )
    layer._buffers.update(converted._buffers)
    layer._parameters["weight"] = converted.weight
