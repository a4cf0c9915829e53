"""The modules whose weight is a matrix: `nn.Linear`, GPT-2's `Conv1D`, convolutions, embeddings."""

from typing import cast

from torch import Tensor, nn

from narrowlab.formats.base import Shape
from narrowlab.nn.forwards import unhooked_forward
from narrowlab.nn.product_proof import is_plain_product
from narrowlab.nn.stacks import DenseStack, Stacked, why_not_experts


def is_conv1d_class(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_conv1d(module: nn.Module) -> bool:
    return is_conv1d_class(type(module))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def weight_of(layer: nn.Module) -> Tensor:
    """The weight as (N, K). A Conv1D stores its transpose, and a Conv2d has a filter a row."""
    if isinstance(layer, DenseStack):  # a copy, if it is transposed
        return layer.by_expert.flatten(0, 1)
    weight = cast(Tensor, layer.weight).detach()
    if isinstance(layer, nn.Conv2d):
        return weight.flatten(1)
    return weight.T if is_conv1d(layer) else weight


def shape_of(layer: nn.Module) -> Shape:
    if isinstance(layer, DenseStack):
        return layer.out_features, layer.in_features
    n, k = weight_of(layer).shape
    return n, k


def weight_name(path: str, layer: nn.Module) -> str:
    """In the dense model's state dict."""
    return path if isinstance(layer, Stacked) else f"{path}.weight".lstrip(".")


def why_not_plain(layer: nn.Module) -> str | None:
    """What `layer` does beyond its product and bias, and would stop doing if it were converted."""
    if isinstance(layer, DenseStack):
        return why_not_experts(layer.owner)
    if isinstance(layer, nn.Embedding):  # which keeps its forward
        if layer.max_norm is not None:
            return "its max_norm changes the weight on each call"
        return None if "weight" in layer._parameters else "its weight is computed, not stored"
    plain = nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear
    kind, function = type(layer), getattr(unhooked_forward(layer), "__func__", None)
    is_known = is_conv1d(layer) or function is plain.forward
    if function is not kind.forward or not (
        is_known or is_plain_product(kind, layer.bias is not None)
    ):
        return f"{kind.__name__} has a forward of its own"
    if isinstance(layer, nn.Conv2d) and type(layer)._conv_forward is not nn.Conv2d._conv_forward:
        return f"{type(layer).__name__} has a convolution of its own"
    if "weight" not in layer._parameters:
        return "its weight is computed, not stored"
    if isinstance(layer.weight, nn.parameter.UninitializedParameter):
        return "it is lazy, and has not run yet"
    return None
