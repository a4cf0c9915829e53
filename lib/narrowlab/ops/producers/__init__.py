"""A norm or an activation, modulation, rotation and quantization, in one pass over x."""

from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.producers import reference
from narrowlab.ops.producers.recipe import Operands, Outputs, Recipe
from narrowlab.ops.tokens import why_not_cuda

__all__ = ["produce"]


def _why_not_cuda(x: Tensor, operands: Operands, recipe: Recipe, out: Outputs) -> str | None:
    is_fp8 = operands.scale_factor is not None or operands.shift_factor is not None
    grid = "e4m3" if is_fp8 else recipe.grid
    return why_not_cuda(x.shape[1], recipe.dtype, x.device, grid, recipe.rotation)


produce = Op("produce", reference.produce, Impl("cuda", f"{__name__}.cuda:produce", _why_not_cuda))
