"""Running a producer: checked in full once, and after that straight to the launch.

The checks depend only on options, shapes, strides, dtypes and devices. They cost several times a
launch, so a call that agrees with an earlier one in all of those repeats its launch.
"""

from operator import add, and_
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from narrowlab.ops.arguments import expect, expect_apart, refuse_gradient
from narrowlab.ops.dispatch import _traces
from narrowlab.ops.opaque import register
from narrowlab.ops.producers import checks, cuda, produce
from narrowlab.ops.producers.activations import Activations
from narrowlab.ops.producers.checks import Options
from narrowlab.ops.producers.recipe import (
    Operands,
    OutputLayout,
    Outputs,
    Recipe,
    allocate,
    output_layout,
)

Produced = Tensor | Activations
MOST_SHORTCUTS = 4096


class Shortcut(NamedTuple):
    launch: cuda.Launch
    layout: OutputLayout
    offsets: list[int]  # from each given tensor to the part of it that is read
    masks: list[int]  # the bits of each address that must be zero
    overlaps: range  # the distances from x at which `out` would overlap it
    format: str | None
    dtype: torch.dtype


_shortcuts: dict[tuple[Any, ...], Shortcut] = {}


def run(
    given: tuple[Any, ...], options: tuple[Any, ...], out: Produced | None, impl: str
) -> Produced:
    """`given` is x and then `Operands`, and `options` is `Options`: plain tuples are cheaper."""
    if torch.compiler.is_compiling() or _traces:
        return _checked(given, Options(*options), out, impl, None)
    buffers, kind = ((out,), None) if type(out) is not Activations else (out[:3], out[3:])
    try:
        outlines = [
            None
            if one is None
            else (one.shape, one.stride(), one.dtype, one.device, one.requires_grad)
            for one in given + buffers
        ]
        key = (options, kind, impl, torch.is_grad_enabled(), *outlines)
        shortcut = _shortcuts.get(key)
    except (AttributeError, TypeError):  # the checks will name the argument
        key = shortcut = None
    if shortcut is not None:
        launch, layout, offsets, masks, overlaps, format, dtype = shortcut
        if out is None:
            buffers = allocate(given[0], layout)
        pointers = [one.data_ptr() for one in given + buffers if one is not None]
        is_apart = pointers[-len(layout)] - pointers[0] not in overlaps
        if is_apart and not any(map(and_, pointers, masks)):
            launch(map(add, pointers, offsets))
            return _wrapped(buffers, format, dtype) if out is None else out
    return _checked(given, Options(*options), out, impl, key)


def _checked(
    given: tuple[Any, ...],
    options: Options,
    out: Produced | None,
    impl: str,
    key: tuple[Any, ...] | None,
) -> Produced:
    x, rows = given[0], checks.rows_of(given[0])
    operands = checks.operands_of(x, Operands(*given[1:]), options)
    recipe = checks.recipe_of(x, options, operands.given_scale is not None)
    refuse_gradient("a producer", *given)
    format = checks.format_of(options) if recipe.grid else None
    layout = output_layout(tuple(x.shape), rows.shape[0], recipe.grid, recipe.dtype)
    buffers = None if out is None else _buffers(out, layout, format, recipe.dtype, x.device)
    if torch.compiler.is_compiling():
        made = torch.ops.narrowlab.produce(rows, list(operands), impl, *recipe)
        made = [one.view(shape) for one, (shape, _) in zip(made, layout.values(), strict=True)]
        if buffers is not None:
            made = [buffer.copy_(one) for buffer, one in zip(buffers, made, strict=True)]
        return _wrapped(tuple(made), format, recipe.dtype)
    arguments = rows, operands, recipe, buffers or allocate(x, layout)
    if rows.shape[0]:
        expect_apart("out", arguments[-1][0], "x", x)
        produce(*arguments, impl=impl)
        if key and impl != "reference" and produce.choose(*arguments) is not produce.reference:
            _remember(key, given, arguments, layout, format)
    return _wrapped(arguments[-1], format, recipe.dtype) if out is None else out


def _remember(
    key: tuple[Any, ...],
    given: tuple[Any, ...],
    arguments: tuple[Tensor, Operands, Recipe, Outputs],
    layout: OutputLayout,
    format: str | None,
) -> None:
    rows, operands, recipe, buffers = arguments
    launch, read = cuda.prepare(rows, operands, recipe)
    pairs = list(zip([one for one in given if one is not None], read, strict=True))
    offsets = [part.data_ptr() - whole.data_ptr() for whole, part in pairs]
    is_copied = not all(torch._C._is_alias_of(whole, part) for whole, part in pairs)
    if is_copied or any(offset % 16 for offset in offsets):
        return
    if len(_shortcuts) >= MOST_SHORTCUTS:
        _shortcuts.clear()
    masks = [15 * (part.numel() > 1) for part in read] + [15]
    overlaps = range(1 - buffers[0].nbytes, given[0].nbytes)
    offsets += [0] * len(buffers)
    _shortcuts[key] = Shortcut(launch, layout, offsets, masks, overlaps, format, recipe.dtype)


def _buffers(
    out: Produced,
    layout: OutputLayout,
    format: str | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Outputs:
    if format is None:
        expect("out", out, *layout["values"], device)
        refuse_gradient("a producer", cast(Tensor, out))
        return (cast(Tensor, out),)
    if not isinstance(out, Activations) or (out.format, out.dtype) != (format, dtype):
        found = (
            f"{out.format} of {out.dtype}" if isinstance(out, Activations) else type(out).__name__
        )
        raise ValueError(f"out must be Activations in {format} of {dtype}, not {found}")
    if "block_scales" not in layout and out.block_scales is not None:
        raise ValueError(f"out.block_scales must be None for {format}")
    for name, (shape, part_dtype) in layout.items():
        expect(f"out.{name}", getattr(out, name), shape, part_dtype, device)
    return tuple([getattr(out, name) for name in layout])


def _wrapped(buffers: tuple[Any, ...], format: str | None, dtype: torch.dtype) -> Produced:
    if format is None:
        return buffers[0]
    return Activations(buffers[0], buffers[1], buffers[2] if buffers[2:] else None, format, dtype)


def _empty(x: Tensor, operands: list[Tensor | None], impl: str, *recipe: Any) -> list[Tensor]:
    made = Recipe(*recipe)
    return list(allocate(x, output_layout(tuple(x.shape), x.shape[0], made.grid, made.dtype)))


def _produce(
    x: Tensor,
    operands: list[Tensor | None],
    impl: str,
    source: str,
    eps: float,
    grid: str | None,
    rotation: int,
    row_scale: float | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    recipe = Recipe._make((source, eps, grid, rotation, row_scale, dtype))
    buffers = _empty(x, operands, impl, *recipe)
    if x.shape[0]:
        produce(x, Operands(*operands), recipe, tuple(buffers), impl=impl)
    return buffers


register("produce", _produce, _empty)
