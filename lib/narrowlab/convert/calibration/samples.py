"""A call of a layer, as the rows of the matrix product that it comes to."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from narrowlab.nn.dense import shape_of


class Sample(NamedTuple):
    x: Tensor
    y: Tensor
    residual: Tensor | None = None  # what `y` is then added to
    chosen: Tensor | None = None  # by the router, if the layer is stacked experts


def input_rows(layer: nn.Module, x: Tensor, kept: Tensor | None) -> Tensor:
    """(M, K). A convolution gives the patches at the `kept` positions, with its groups pooled."""
    if not isinstance(layer, nn.Conv2d):
        return x.reshape(-1, x.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    maps = x.reshape(-1, *x.shape[-3:])
    windows = functional.pad(maps, layer._reversed_padding_repeated_twice, mode)
    axes = zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, size, step, gap in axes:
        windows = windows.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return _at(windows, kept).reshape(-1, shape_of(layer)[1])


def output_rows(layer: nn.Module, y: Tensor, kept: Tensor | None) -> Tensor:
    """(M, N), to go with `input_rows`."""
    if isinstance(layer, nn.Conv2d):
        return _at(y.reshape(-1, *y.shape[-3:]), kept)
    return y.reshape(-1, y.shape[-1])


def _at(maps: Tensor, kept: Tensor | None) -> Tensor:
    """(images, channels, height, width, ...) at some of its positions, which come first."""
    assert kept is not None
    height, width = maps.shape[2:4]
    return maps[kept // (height * width), :, kept // width % height, kept % width]
