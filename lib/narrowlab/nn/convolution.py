"""A `Conv2d` whose weight is stored in a format. This saves memory, and never time."""

from typing import Any

from torch import Tensor, nn

from narrowlab.nn.dense import is_linear
from narrowlab.nn.owner import MatrixOwner


class QuantConv2d(MatrixOwner, nn.Conv2d):  # type: ignore[override]
    """The convolution itself runs in floats, so activations are not quantized in any format."""

    dense_class = nn.Conv2d

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """PEFT calls a layer's class to make an adapter's convolutions, which must be dense."""
        return nn.Conv2d(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._decode(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, decoded on each call"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size


def has_matrix(module: nn.Module, convolutions: bool) -> bool:
    """Whether `module` is a linear layer or, with `convolutions`, a Conv2d that is still dense."""
    if isinstance(module, nn.Conv2d):
        return convolutions and not isinstance(module, QuantConv2d)
    return is_linear(module)
