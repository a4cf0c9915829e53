"""From a producer's public arguments to a recipe and its operands, or to a clear error."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.ops.arguments import expect_floats
from narrowlab.ops.producers.activations import FORMATS, grid_and_rotation
from narrowlab.ops.producers.recipe import Operands, Recipe
from narrowlab.results.wording import suggest

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FP8_DTYPES = (torch.float8_e4m3fn, torch.uint8)
ALIASES = {"convrot8": "rotated_int8"}


class Options(NamedTuple):
    """The arguments that are not tensors."""

    source: str
    eps: float
    out_format: str | None
    act_scale: float | str | None
    impl: str
    scale_index: int | None = None
    shift_index: int | None = None


def format_of(options: Options) -> str | None:
    name = options.out_format
    if name is None:
        return None
    if name not in (known := (*FLOATS, *FORMATS, *ALIASES)):
        raise ValueError(f"there is no out_format {name!r}; {suggest(str(name), known)}")
    return ALIASES.get(name, name)


def recipe_of(x: Tensor, options: Options, has_given_scale: bool) -> Recipe:
    source, eps, name, d = options.source, options.eps, format_of(options), x.shape[-1]
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    is_static = has_given_scale or options.act_scale not in (None, "token")
    if is_static and not (name or "").endswith(("fp8", "nvfp4")):
        raise ValueError(f"act_scale is for fp8 and nvfp4 outputs, not for out_format={name!r}")
    if name is None or name in FLOATS:
        return Recipe(source, eps, None, 1, None, FLOATS[name] if name else x.dtype)
    if d % 16 and name not in ("fp8", "int8", "int4"):
        raise ValueError(f"{name} needs a width divisible by 16, got {d}")
    grid, rotation = grid_and_rotation(name, d)
    row_scale = 1.0 if has_given_scale else _row_scale(options.act_scale, grid == "nvfp4")
    return Recipe(source, eps, grid, rotation, row_scale, x.dtype)


def _row_scale(act_scale: object, defaults_to_one: bool) -> float | None:
    if act_scale is None or act_scale == "token":
        return 1.0 if act_scale is None and defaults_to_one else None
    if not isinstance(act_scale, int | float) or not 0 < act_scale < 2.0**127:
        wanted = 'a positive number, an fp32 tensor of one element, or "token"'
        raise ValueError(f"act_scale must be {wanted}, not {act_scale!r}")
    return float(act_scale)


def rows_of(x: Tensor) -> Tensor:
    expect_floats("x", x, x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape (..., D) with D at least 1, not {tuple(x.shape)}")
    return x.reshape(-1, x.shape[-1])


def operands_of(x: Tensor, given: Operands, options: Options) -> Operands:
    """Views of the `given` tensors wherever their strides allow."""
    up = given.up
    if up is not None:
        expect_floats("up", up, x)
        if up.shape != x.shape:
            raise ValueError(
                f"up must have the gate's shape {tuple(x.shape)}, not {tuple(up.shape)}"
            )
        up = up.reshape(-1, x.shape[-1])
    scale = _term(
        "scale", given.scale, given.scale_table, given.scale_factor, options.scale_index, x
    )
    shift = _term(
        "shift", given.shift, given.shift_table, given.shift_factor, options.shift_index, x
    )
    weight, gains = _vector("weight", given.weight, x), _vector("inv_s", given.gains, x)
    act_scale = None if given.given_scale is None else _scalar("act_scale", given.given_scale, x)
    return Operands(up, weight, scale[0], shift[0], gains, act_scale, *scale[1:], *shift[1:])


def _vector(name: str, tensor: Tensor | None, x: Tensor) -> Tensor | None:
    if tensor is not None:
        expect_floats(name, tensor, x)
        if tensor.shape != x.shape[-1:]:
            raise ValueError(f"{name} must have shape ({x.shape[-1]},), not {tuple(tensor.shape)}")
    return tensor


def _scalar(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    expect_floats(name, tensor, x, (torch.float32,))
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, not shape {tuple(tensor.shape)}")
    return tensor.reshape(1)


def _term(
    name: str,
    values: Tensor | None,
    table: Tensor | None,
    factor: Tensor | None,
    index: int | None,
    x: Tensor,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if values is None:
        return None, None, None
    if factor is not None:
        expect_floats(f"{name}'s codes", values, x, FP8_DTYPES)
        codes = _shared_rows(name, values.view(torch.uint8), x)
        return codes, None, _scalar(f"{name}'s factor", factor, x)
    expect_floats(name, values, x)
    if table is None:
        return _shared_rows(name, values, x), None, None
    expect_floats(f"{name}'s table", table, x)
    if table.ndim != 2 or values.shape[-2:] != table.shape:
        raise ValueError(
            f"{name} needs temb of shape (..., chunks, D) and a table of (chunks, D), "
            f"not {tuple(values.shape)} and {tuple(table.shape)}"
        )
    if not isinstance(index, int) or not 0 <= index < table.shape[0]:
        raise IndexError(f"{name}'s index must be from 0 to {table.shape[0] - 1}, not {index!r}")
    return _shared_rows(name, values.select(-2, index), x), table[index], None


def _shared_rows(name: str, term: Tensor, x: Tensor) -> Tensor:
    """`term` as (G, D). Its leading sizes line up with those of x from the left."""
    d, leading, own = x.shape[-1], tuple(x.shape[:-1]), tuple(term.shape[:-1])
    if term.ndim and term.shape[-1] == d:
        if math.prod(own) == 1 or own == (math.prod(leading),):
            return term.reshape(-1, d)
        own += (1,) * (len(leading) - len(own))
        if len(own) == len(leading) and all(a in (1, b) for a, b in zip(own, leading, strict=True)):
            varying = 1 + max(axis for axis, size in enumerate(own) if size != 1)
            return term.reshape(*own[:varying], d).expand(*leading[:varying], d).reshape(-1, d)
    raise ValueError(
        f"{name} of shape {tuple(term.shape)} does not fit x of shape {tuple(x.shape)}; "
        f"give {d} values in all, for each batch item, or for each token"
    )
