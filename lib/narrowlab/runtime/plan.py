"""A plan: all that a call does, as plain data. It serves any tensors of the same layouts.

Tensors are known by their slots in one list: first the call's own, then those that steps make.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.runtime.device import without_autocast
from narrowlab.runtime.driver import Boxes
from narrowlab.runtime.kernel import Kernel
from narrowlab.runtime.stand_in import StandIn

_C: Any = torch._C
Slots = list[Any]
TENSORS: Any = Tensor, StandIn
SCALARS = frozenset([type(None), bool, int, float, str, torch.dtype])  # skipped, to save time


def tensors_in(value: Any) -> list[Tensor]:
    """Through tuples, lists and dicts, in order."""
    if not isinstance(value, (tuple, list, dict)):
        return [value] if isinstance(value, TENSORS) else []
    found: list[Any] = []
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) not in SCALARS:
            found += [item] if isinstance(item, TENSORS) else tensors_in(item)
    return found


def replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to each `kind` in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [one if type(one) in SCALARS else replaced(one, kind, function) for one in value]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    if isinstance(value, dict):
        return {key: replaced(item, kind, function) for key, item in value.items()}
    return value


def filled(value: Any, slots: Slots) -> Any:
    return replaced(value, StandIn, lambda one: one.of(slots))


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    arguments: bytes
    # In pairs: a place in `arguments`, and the slot whose address it gains.
    pointers: tuple[int, ...]
    maps: tuple[Boxes, ...]


class Allocate(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    gpu: int | None  # its index, for a CUDA device

    def __call__(self, slots: Slots) -> None:
        slot, shape, strides, dtype, device, gpu = self
        if gpu is not None and gpu == _C._cuda_getDevice():
            # As compiled graphs do. It skips the dispatcher, which is half of the cost.
            slots[slot] = _C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)
        else:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Call(NamedTuple):
    """A step in PyTorch: cuBLAS, a CPU kernel, a copy or a reference."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # with stand-ins for its tensors
    results: tuple[int, ...]  # the slots that take what it returns
    device: torch.device
    spent: tuple[int, ...] = ()  # the slots that no later step needs

    def __call__(self, slots: Slots) -> None:
        with without_autocast(self.device):
            returned = self.function(*filled(self.arguments, slots))
        for slot, tensor in zip(self.results, tensors_in(returned), strict=False):
            slots[slot] = tensor.contiguous()
        for slot in self.spent:
            slots[slot] = None


class MarkWritten(NamedTuple):
    """Tells autograd of a kernel's write to a tensor of the caller's."""

    written: tuple[int, ...]

    def __call__(self, slots: Slots) -> None:
        torch.autograd.graph.increment_version([slots[slot] for slot in self.written])


class Plan(NamedTuple):
    steps: tuple[Launch | Callable[[Slots], None], ...]
    homes: tuple[tuple[int, int], ...]  # for each slot, the slot whose memory holds it, and where
    # Two inputs, and the distances from the first to the second between which they overlap.
    apart: tuple[tuple[int, int, int, int], ...]
    stream: Callable[[], int]
    result: Callable[[Slots], Any]
    chosen: dict[str, Any]  # the implementation of each op
    checks: list[Any]  # the self-checks among its steps; a plan that has any is not kept

    def overlap(self, inputs: list[Tensor]) -> tuple[int, int] | None:
        """An input that the plan would write, and one that this would damage."""
        for written, other, nearest, farthest in self.apart:
            if nearest < inputs[other].data_ptr() - inputs[written].data_ptr() < farthest:
                return written, other
        return None
