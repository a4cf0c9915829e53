"""The specifications of `quantize_tokens` and of the producers."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics import hadamard, integers, nvfp4
from narrowlab.numerics.minifloat import decode_e4m3, encode_e4m3
from narrowlab.numerics.scales import row_scales
from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.spec import (
    LIMITS,
    SMALLEST_GIVEN_SCALE,
    ActivationType,
    Operands,
    Spec,
    as_matrix,
)


def quantize_tokens(x: Tensor, type: ActivationType, rotation: int) -> Matrix:
    """Rotate (M, K) `x` in blocks of `rotation`, round to its dtype, and quantize each row."""
    values = _rotate_and_round(x, rotation)
    scales = row_scales(values, LIMITS[type])
    return _encode(values / scales[:, None], scales, type)


def produce(x: Tensor, operands: Operands, spec: Spec) -> list[Tensor]:
    """Arithmetic is fp32, and rounds to `spec.dtype` only where written here."""
    values = _modulated(x, operands, spec).to(spec.dtype)
    if operands.passed is not None:
        values = torch.cat([operands.passed.to(spec.dtype), values], 1)
    if operands.gains is not None:
        values = values.float() * operands.gains.float()
    if spec.type is None:
        return [values.to(spec.dtype, copy=values is x)]
    if spec.rotation > 1:
        values = _rotate_and_round(values.to(spec.dtype), spec.rotation)
    if spec.row_scale is None:
        made = quantize_tokens(values.float(), spec.type, 1)
    else:
        given = operands.given_scale
        if given is None:
            given = values.new_full((1,), spec.row_scale, dtype=torch.float32)
        scales = given.clamp(min=SMALLEST_GIVEN_SCALE).expand(len(values))
        made = _encode(values.float() * scales.reciprocal()[:, None], scales, spec.type)
    blocks = [] if made.block_scales is None else [swizzle(made.block_scales)]
    return [made.codes, made.scales, *blocks]


def _modulated(x: Tensor, operands: Operands, spec: Spec) -> Tensor:
    values = x.float()
    if spec.source == "gelu":
        return functional.gelu(values, approximate="tanh")
    if operands.up is not None:
        return functional.silu(values) * operands.up.float()
    if spec.source == "layer":
        values = values - values.mean(-1, keepdim=True)
    if spec.source != "plain":
        values = values / (values.square().mean(-1, keepdim=True) + spec.eps).sqrt()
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


def _rotate_and_round(x: Tensor, rotation: int) -> Tensor:
    """In fp32. Rotation can lift a value past the top of fp16, and such a value stays unrounded."""
    exact = hadamard.rotate(x.float(), rotation)
    rounded = exact.to(x.dtype).float()
    return torch.where(rounded.isinf(), exact, rounded)


def _encode(scaled: Tensor, scales: Tensor, type: ActivationType) -> Matrix:
    blocks = None
    if type == "nvfp4":
        codes, blocks = nvfp4.encode(scaled)
    elif type == "e4m3":
        codes = encode_e4m3(scaled)
    else:
        codes = integers.round_to_grid(scaled, int(LIMITS[type])).to(torch.int8)
    return as_matrix(type, scaled.shape[1], codes, scales, blocks)
