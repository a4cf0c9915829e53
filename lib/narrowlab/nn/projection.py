"""Linear layers that take the same tokens, with what comes just before and after them."""

from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn

from narrowlab.formats.weight_only import WeightOnly, packed
from narrowlab.nn.linear import QuantLinear
from narrowlab.ops import projection
from narrowlab.ops.dispatch import NotApplicable
from narrowlab.ops.quantize.public import adaln, swiglu
from narrowlab.runtime.target import target_of

MOST_TOKENS = 16  # of one launch; more are worth each layer's tiled kernel


class Norm(NamedTuple):
    """An RMSNorm."""

    gains: Tensor | None = None
    eps: float = 0.0


def project(
    x: Tensor,
    *layers: nn.Module,
    norm: Norm = Norm(),  # noqa: B008
    is_gated: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """Each layer's result for norm(x), which is (M, K). If `is_gated`, silu(first)·second.

    For a few tokens and layers of one kind, dense or weight-only, that is one launch, which passes
    their hooks by. Otherwise each layer is called.
    """
    if x.shape[0] <= MOST_TOKENS and target_of(x.device).kind == "cuda":
        operands = [_operands(layer) for layer in layers]
        if all(operands):
            with suppress(NotApplicable):
                given = x, operands, *norm, "swiglu" if is_gated else None, residual, "mma"
                return projection.project.run(given)
    if norm.gains is not None:
        x = adaln(x, norm="rms", weight=norm.gains, eps=norm.eps)
    results = [layer(x) for layer in layers]
    if is_gated:
        results = [swiglu(*results)]
    return results if residual is None else [results[0].add_(residual)]


def _operands(layer: nn.Module) -> projection.Layer | None:
    if type(layer) is QuantLinear and type(layer.format) is WeightOnly:
        return packed(layer.tensors), layer.bias
    return (layer.weight, layer.bias) if type(layer) is nn.Linear else None
