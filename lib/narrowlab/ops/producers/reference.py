"""The specification of the producers."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.minifloat import decode_e4m3
from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops.producers.recipe import SMALLEST_GIVEN_SCALE, Operands, Outputs, Recipe
from narrowlab.ops.tokens import reference as tokens
from narrowlab.runtime.device import without_autocast


def produce(x: Tensor, operands: Operands, recipe: Recipe, out: Outputs) -> Outputs:
    """Fills `out`. Arithmetic is fp32, and rounds to `recipe.dtype` only where written here."""
    values = _modulated(x, operands, recipe).to(recipe.dtype)
    if operands.gains is not None:
        values = values.float() * operands.gains.float()
    with without_autocast(x.device):
        results = [values] if recipe.grid is None else _quantized(values, operands, recipe)
    for buffer, result in zip(out, results, strict=True):
        buffer.copy_(result.reshape(buffer.shape))
    return out


def _modulated(x: Tensor, operands: Operands, recipe: Recipe) -> Tensor:
    values = x.float()
    if recipe.source == "gelu":
        return functional.gelu(values, approximate="tanh")
    if operands.up is not None:
        return functional.silu(values) * operands.up.float()
    if recipe.source == "layer":
        values = values - values.mean(-1, keepdim=True)
    if recipe.source != "plain":
        values = values / (values.square().mean(-1, keepdim=True) + recipe.eps).sqrt()
    if operands.weight is not None:
        values = values * operands.weight.float()
    if operands.scale is not None:
        scale = _term(operands.scale, operands.scale_table, operands.scale_factor)
        values = (values.unflatten(0, (len(scale), -1)) * (1 + scale)).flatten(0, 1)
    if operands.shift is not None:
        shift = _term(operands.shift, operands.shift_table, operands.shift_factor)
        values = (values.unflatten(0, (len(shift), -1)) + shift).flatten(0, 1)
    return values


def _term(rows: Tensor, table: Tensor | None, factor: Tensor | None) -> Tensor:
    values = rows.float() if factor is None else decode_e4m3(rows) * factor
    return (values if table is None else values + table.float())[:, None]


def _quantized(values: Tensor, operands: Operands, recipe: Recipe) -> list[Tensor]:
    assert recipe.grid is not None
    if recipe.rotation > 1:
        values = tokens.rotate_and_round(values.to(recipe.dtype), recipe.rotation)
    if recipe.row_scale is None:
        codes, scales, blocks = tokens.quantize_tokens(values.float(), recipe.grid, 1)
    else:
        given = operands.given_scale
        if given is None:
            given = values.new_full((1,), recipe.row_scale, dtype=torch.float32)
        scales = given.clamp(min=SMALLEST_GIVEN_SCALE).expand(len(values))
        codes, blocks = tokens.encode(values.float() * scales.reciprocal()[:, None], recipe.grid)
    return [codes, scales] if blocks is None else [codes, scales, swizzle(blocks)]
