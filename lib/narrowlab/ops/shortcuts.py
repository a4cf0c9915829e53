"""Calls that are checked in full once, and after that go straight to their launch.

An op's checks depend only on its options and on shapes, strides, dtypes and devices. They cost
several times a launch, so a call that agrees with an earlier one in those repeats its launch.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import add, and_, call
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from narrowlab.ops.arguments import span
from narrowlab.ops.dispatch import traces

MOST_KEYS, MOST_FOR_A_KEY = 1024, 8


class Launched(NamedTuple):
    """How a call that passed its checks was carried out."""

    launch: Callable[[Iterable[int]], None]  # takes the addresses of `read`, then of `written`
    read: Sequence[Tensor]  # a view or a copy of each input
    written: Sequence[Tensor]
    wrap: Callable[[Sequence[Tensor]], Any]  # makes the call's result from tensors like `written`


class _Shortcut(NamedTuple):
    fits: Callable[..., bool]
    launch: Callable[[Iterable[int]], None]
    allocators: list[Callable[[], Tensor]]  # one for each output
    offsets: list[int]  # from each tensor to the part of it that the kernel takes; empty if all 0
    masks: list[int]  # the bits of each address that must be zero
    overlaps: range  # the distances from the first input at which the first output overlaps it
    wrap: Callable[[Sequence[Tensor]], Any]


class Shortcuts:
    """`checked(inputs, options, out)` is the long way. It returns the result and any `Launched`."""

    def __init__(self, checked: Callable[..., tuple[Any, Launched | None]]) -> None:
        self.checked = checked
        self.known: dict[tuple[Any, ...], list[_Shortcut]] = {}

    def run(self, inputs: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        """`out` is None, a tensor, or a tuple of three tensors and their description."""
        if torch.compiler.is_compiling() or traces:
            return self.checked(inputs, options, out)[0]
        slots, kind = (
            (inputs + out[:3], out[3:]) if isinstance(out, tuple) else ((*inputs, out), ())
        )
        try:
            key = (options, kind, torch.is_grad_enabled(), inputs[0].shape, *map(type, slots))
            candidates = self.known.get(key, ())
        except (AttributeError, TypeError):  # the checks will name the argument
            return self.checked(inputs, options, out)[0]
        tensors = [one for one in slots if one is not None]
        for fits, launch, allocators, offsets, masks, overlaps, wrap in candidates:
            if not fits(*tensors):
                continue
            if out is None:
                tensors += map(call, allocators)
            pointers, first_output = [*map(Tensor.data_ptr, tensors)], -len(allocators)
            if pointers[first_output] - pointers[0] in overlaps or any(map(and_, pointers, masks)):
                return self.checked(inputs, options, out)[0]
            launch(map(add, pointers, offsets) if offsets else pointers)
            return wrap(tensors[first_output:]) if out is None else out
        result, launched = self.checked(inputs, options, out)
        if launched and (shortcut := _shortcut(tensors, launched)):
            if len(self.known) >= MOST_KEYS:
                self.known.clear()
            self.known[key] = [shortcut, *candidates][:MOST_FOR_A_KEY]
        return result


def _shortcut(tensors: list[Tensor], launched: Launched) -> _Shortcut | None:
    """None if an input had to be copied."""
    launch, read, written, wrap = launched
    offsets = []
    for whole, part in zip(tensors, read, strict=False):
        offsets.append(part.data_ptr() - whole.data_ptr())
        if (
            offsets[-1] % 16
            or part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr()
        ):
            return None
    return _Shortcut(
        _guard(tensors),
        launch,
        list(map(_allocator, written)),
        offsets + [0] * len(written) if any(offsets) else [],
        [15 * (part.numel() > 1) for part in read] + [15],
        range(1 - written[0].nbytes, span(tensors[0])),
        wrap,
    )


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    """The cheapest of torch's ways to ask for a tensor."""
    layout = tuple(like.shape), like.stride()
    return partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def _guard(like: list[Tensor]) -> Callable[..., bool]:
    """Tests tensors for the same shapes, strides, dtypes, devices and need of a gradient.

    It is the check that guards torch's compiled graphs. In Python it would cost more than a launch.
    """
    if len(set(map(id, like))) < len(like):  # torch's check refuses a tensor that comes twice
        guards = [_guard([one]) for one in like]
        return lambda *tensors: all(map(call, guards, tensors))
    sizes: list[Any] = [list(one.shape) for one in like]
    strides: list[Any] = [list(one.stride()) for one in like]
    return TensorGuards(*like, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
