"""From a producer's public arguments to its plan, or to a clear error."""

import math
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.arguments import FLOATS, expect
from narrowlab.ops.entry import Entry, is_recorded
from narrowlab.ops.quantize import produce
from narrowlab.ops.quantize.activations import FORMATS, rotation_of
from narrowlab.ops.quantize.spec import (
    ActivationType,
    Operands,
    Spec,
    output_layout,
    produced_shape,
)
from narrowlab.results.wording import suggest
from narrowlab.runtime.builder import PlanBuilder

FLOAT_FORMATS = dict(zip(("bf16", "fp16", "fp32"), FLOATS, strict=True))
ALIASES = {"convrot8": "rotated_int8"}

_good_scales: dict[int, tuple[int | None, Any]] = {}  # by id, each with the version that was read


def _plan_producer(
    plan: PlanBuilder,
    x: Tensor,
    format: str | None,
    passed: Tensor | None,
    up: Tensor | None,
    inv_s: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    scale_table: Tensor | None,
    scale_index: int | None,
    scale_factor: Tensor | None,
    shift: Tensor | None,
    shift_table: Tensor | None,
    shift_index: int | None,
    shift_factor: Tensor | None,
    act_scale: Tensor | None,
    row_scale: float | None,
    per_token: bool,
    source: str,
    eps: float,
    impl: str,
) -> list[Tensor]:
    expect("x", x, None, *FLOATS)
    if x.ndim == 0 or (d := x.shape[-1]) == 0:
        raise ValueError(f"x must have shape (..., D) with D at least 1, not {tuple(x.shape)}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    for name, one, shape in ("up", up, x.shape), ("inv_s", inv_s, (d,)), ("weight", weight, (d,)):
        if one is not None:
            expect(name, one, shape, *FLOATS)
    if passed is not None:
        expect("passed", passed, (*x.shape[:-1], *passed.shape[-1:]), *FLOATS)
    whole, (type, dtype) = produced_shape(x, passed), _types(x, format)
    d = whole[-1]
    rotation = rotation_of(str(format), d) if type else 1
    if d % 16 and type and (type == "nvfp4" or FORMATS[str(format)][1]):
        raise ValueError(f"{format} needs a width divisible by 16, got {d}")
    if (act_scale is not None or row_scale is not None) and type not in ("e4m3", "nvfp4"):
        raise ValueError(f"act_scale is for fp8 and nvfp4 outputs, not for out_format={format!r}")
    if row_scale is None:
        row_scale = 1.0 if act_scale is not None or (type == "nvfp4" and not per_token) else None
    elif not isinstance(row_scale, int | float) or not 0 < row_scale < 2.0**127:
        wanted = 'a positive number, an fp32 tensor of one element, or "token"'
        raise ValueError(f"act_scale must be {wanted}, not {row_scale!r}")
    operands = Operands(
        None if up is None else plan.rows(up),
        inv_s,
        None if act_scale is None else _scalar("act_scale", act_scale),
        weight,
        *_term(plan, "scale", x, scale, scale_table, scale_index, scale_factor),
        *_term(plan, "shift", x, shift, shift_table, shift_index, shift_factor),
        None if passed is None else plan.rows(passed),
    )
    spec = Spec(source, eps, type, rotation, row_scale, dtype)
    made = produce.plan(plan, plan.rows(x), operands, spec, impl=impl)
    shapes = [shape for shape, _ in output_layout(whole, type, dtype).values()]
    return [plan.reshape(one, *shape) for one, shape in zip(made, shapes, strict=True)]


def check_scale(scale: Tensor) -> None:
    """Reading a GPU's tensor waits for it, so that is done once for each write, and in no graph."""
    if is_recorded() or scale.numel() != 1 or scale.is_meta:
        return
    version = None if scale.is_inference() else scale._version
    if not scale.is_cpu:
        known = _good_scales.get(id(scale))
        if known and known[0] == version:
            return
        if scale.is_cuda and torch.cuda.is_current_stream_capturing():
            return
    if not 0 < (value := scale.item()) < 2.0**127:
        raise ValueError(f"act_scale must be positive and finite, but its tensor holds {value}")
    if not scale.is_cpu:
        forget = partial(_good_scales.pop, id(scale))
        _good_scales[id(scale)] = version, weakref.ref(scale, forget)


def _types(x: Tensor, format: str | None) -> tuple[ActivationType | None, torch.dtype]:
    """Of the codes, if there are any, and of the values."""
    if format is None or format in FLOAT_FORMATS:
        return None, FLOAT_FORMATS[format] if format else x.dtype
    if format not in FORMATS:
        known = *FLOAT_FORMATS, *FORMATS, *ALIASES
        raise ValueError(f"there is no out_format {format!r}; {suggest(str(format), known)}")
    return FORMATS[format][0], x.dtype


def _empty(x: Tensor, format: str | None, passed: Tensor | None, *_: Any) -> list[Tensor]:
    layout = output_layout(produced_shape(x, passed), *_types(x, format))
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in layout.values()]


def _scalar(name: str, tensor: Tensor) -> Tensor:
    expect(name, tensor, None, torch.float32)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, not shape {tuple(tensor.shape)}")
    return tensor.view(1)


def _term(
    plan: PlanBuilder, name: str, x: Tensor, values: Any, table: Any, index: Any, factor: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Its values, their table's row and their factor."""
    if values is None:
        return None, None, None
    if factor is not None:
        expect(f"{name}'s codes", values, None, torch.float8_e4m3fn, torch.uint8)
        values, factor = values.view(torch.uint8), _scalar(f"{name}'s factor", factor)
    else:
        expect(name, values, None, *FLOATS)
    if table is not None or index is not None:
        expect(f"{name}'s table", table, None, *FLOATS)
        if table.ndim != 2 or values.shape[-2:] != table.shape:
            raise ValueError(
                f"{name} needs temb of shape (..., chunks, D) and a table of (chunks, D), "
                f"not {tuple(values.shape)} and {tuple(table.shape)}"
            )
        if not isinstance(index, int) or not 0 <= index < table.shape[0]:
            raise IndexError(
                f"{name}'s index must be from 0 to {table.shape[0] - 1}, not {index!r}"
            )
        values, table = values[..., index, :], table[index]
    return _shared_rows(plan, name, values, x), table, factor


def _shared_rows(plan: PlanBuilder, name: str, term: Tensor, x: Tensor) -> Tensor:
    """`term` as (G, D). Its leading sizes line up with those of x from the left."""
    d, leading, own = x.shape[-1], tuple(x.shape[:-1]), tuple(term.shape[:-1])
    if term.ndim and term.shape[-1] == d:
        if math.prod(own) == 1 or own == (math.prod(leading),):
            return plan.rows(term)
        own += (1,) * (len(leading) - len(own))
        if len(own) == len(leading) and all(a in (1, b) for a, b in zip(own, leading, strict=True)):
            varying = 1 + max(axis for axis, size in enumerate(own) if size != 1)
            return plan.rows(term.view(*own[:varying], d).expand(*leading[:varying], d))
    raise ValueError(
        f"{name} of shape {tuple(term.shape)} does not fit x of shape {tuple(x.shape)}; "
        f"give {d} values in all, for each batch item, or for each token"
    )


producer = Entry("producer", _plan_producer, _empty)
