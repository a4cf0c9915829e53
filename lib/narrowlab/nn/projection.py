"""Linear layers that take the same tokens, with what comes just before and after them."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.weight_only import WeightOnly, packed
from narrowlab.nn.linear import QuantLinear
from narrowlab.ops import projection
from narrowlab.ops.dispatch import NotApplicable
from narrowlab.ops.quantize.public import adaln, swiglu
from narrowlab.runtime.target import target_of


def project(
    x: Tensor,
    *layers: nn.Module | Tensor,  # or a weight alone
    norm: tuple[Tensor, float] | None = None,  # an RMSNorm's gains and eps
    is_gated: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """Each layer's result for norm(x), which is (M, K). If `is_gated`, silu(first)·second.

    On a GPU, dense and weight-only layers go through one op, which passes their hooks by. For a few
    tokens that is one launch. Other layers are called.
    """
    gains, eps = norm or (None, 0.0)
    bare = [operands for layer in layers if (operands := _operands(layer))]
    if len(bare) == len(layers) and (impl := projection.fastest(target_of(x.device), len(x), bare)):
        with suppress(NotApplicable):
            around = projection.Around(gains, eps, "swiglu" if is_gated else None, residual)
            return projection.project.run((x, bare, around, impl))
    if gains is not None:
        x = adaln(x, norm="rms", weight=gains, eps=eps)
    results = [functional.linear(x, one) if isinstance(one, Tensor) else one(x) for one in layers]
    if is_gated:
        results = [swiglu(*results)]
    return results if residual is None else [results[0].add_(residual)]


def _operands(layer: nn.Module | Tensor) -> tuple[Any, Tensor | None] | None:
    if isinstance(layer, Tensor):
        return layer, None
    if type(layer) is QuantLinear and type(layer.format) is WeightOnly:
        return packed(layer.tensors), layer.bias
    return (layer.weight, layer.bias) if type(layer) is nn.Linear else None
