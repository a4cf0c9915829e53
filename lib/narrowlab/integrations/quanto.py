"""quanto returns new modules. This lets a layer become one, keeping its identity and its hooks."""

from typing import cast

from optimum import quanto
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.nn.dense import swap_class


class _LinearFirst(nn.Linear):
    """Python lets an object change class only if the first bases match, and quanto's is a mixin."""


class QLinear(_LinearFirst, quanto.QLinear):  # type: ignore[misc]
    def forward(self, input: Tensor | None = None) -> Tensor:
        if input is None:  # a convolution asks for its filters
            return self.weight.dequantize()
        # quanto 0.2.7 adds the bias as a second step too, but forgets to in its FP8 CUDA path.
        y = functional.linear(input, cast(Tensor, self.qweight))
        return y if self.bias is None else y + self.bias


def convert(name: str, layer: nn.Linear) -> None:
    converted = quanto.QLinear.from_module(layer, weights=quanto.qtypes[name])
    converted.freeze()
    swap_class(layer, QLinear)
    vars(layer).update(
        {key: value for key, value in vars(converted).items() if key not in vars(layer)}
    )
    layer._buffers.update(converted._buffers)
    layer._parameters["weight"] = converted.weight
