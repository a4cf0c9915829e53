"""Making a plan. Every tensor that it takes or gives is a `StandIn`."""

import math
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from narrowlab.runtime.kernel import Kernel, TensorMap
from narrowlab.runtime.plan import (
    Allocate,
    Call,
    Launch,
    MarkWritten,
    Plan,
    Slots,
    filled,
    replaced,
    tensors_in,
)
from narrowlab.runtime.stand_in import ALIGNMENT, StandIn
from narrowlab.runtime.target import Target

Value = TypeVar("Value")
LINE = 1024  # each part of the scratch buffer starts on a multiple of this


class PlanBuilder:
    """Without `has_memory`, the inputs have no addresses, and only references can take them."""

    def __init__(self, target: Target, has_memory: bool = True) -> None:
        self.target, self.has_memory = target, has_memory
        self.steps: list[tuple[Launch | Call, list[int]]] = []  # each with the slots that it uses
        self.chosen: dict[str, Any] = {}
        self.checks: list[Any] = []
        self._gpu = target.device.index if target.kind == "cuda" else None
        self._buffers: list[StandIn] = []  # by slot
        self._inputs = 0
        self._writes: dict[int, StandIn] = {}  # views of inputs, by the slot that they are to hold
        self._homes: dict[int, tuple[int, int]] = {}  # of the tensors that are parts of another

    def input(self, tensor: Tensor) -> Any:
        """The call's next tensor. All of them come before any other."""
        skew = tensor.data_ptr() % ALIGNMENT if self._gpu is not None and self.has_memory else 0
        strides = None if tensor.is_contiguous() else tensor.stride()
        made = StandIn(self._inputs, tuple(tensor.shape), tensor.dtype, strides, 0, skew)
        self._inputs += 1
        self._buffers.append(made)
        return made

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        self._buffers.append(made := StandIn(len(self._buffers), tuple(shape), dtype))
        return made

    def is_aligned(self, tensor: Any) -> bool:
        return bool((tensor.skew + tensor.offset) % ALIGNMENT == 0)

    def dense(self, value: Value) -> Value:
        """`value`, with a copy of each tensor in it that is not contiguous and aligned."""
        return replaced(value, StandIn, lambda one: self.cast(one, one.dtype))

    def cast(self, tensor: Any, dtype: torch.dtype) -> Any:
        """Contiguous and aligned, too. None stays None."""
        if tensor is None or (tensor.is_dense and tensor.dtype == dtype):
            return tensor
        copy = partial(Tensor.to, dtype=dtype, copy=True, memory_format=torch.contiguous_format)
        return self.call(copy, tensor, into=self.empty(tensor.shape, dtype))

    def reshape(self, tensor: Any, *shape: int) -> Any:
        if tensor.shape == shape:
            return tensor
        if tensor.strides is None:
            return StandIn(tensor.slot, shape, tensor.dtype, None, tensor.offset, tensor.skew)
        try:
            return tensor.view(shape)
        except RuntimeError:
            return self.reshape(self.dense(tensor), *shape)

    def rows(self, tensor: Tensor) -> Any:
        """(..., K) as (M, K)."""
        return self.reshape(tensor, math.prod(tensor.shape[:-1]), tensor.shape[-1])

    def launch(
        self, kernel: Kernel, grid: tuple[int, int], *values: Any, strided: bool = False
    ) -> None:
        """A value for each field of the kernel's arguments. None is a null pointer.

        Unless the kernel takes them `strided`, it is given its tensors contiguous and aligned.
        """
        pointers: list[int] = []
        numbers, maps = list(values), []
        for index, at in kernel.arguments.pointers:
            if (value := values[index]) is None:
                numbers[index] = 0
                continue
            if type(value) is TensorMap:
                maps.append(value.boxes(at))
                value = value.matrix
            value = value if value.is_dense or strided else self.dense(value)
            numbers[index] = value.offset
            pointers += at, value.slot
        step = Launch(kernel, grid, kernel.arguments.pack(*numbers), tuple(pointers), tuple(maps))
        self.steps.append((step, pointers[1::2]))

    def call(self, function: Callable[..., Any], *arguments: Any, into: Any = None) -> Any:
        """What `function` returns is to be `into`: tensors from `empty`, that nothing has used."""
        step = Call(function, arguments, tuple(_slots(into)), self.target.device)
        self.steps.append((step, [*_slots(arguments), *step.results]))
        return into

    def write(self, made: Any, buffer: Tensor) -> None:
        """Leave `made` in `buffer`, a contiguous start of an input. Kernels write it directly."""
        self._writes[made.slot] = self.reshape(buffer, *made.shape)

    def concatenate(self, first: Any, second: Any) -> Any:
        """Two (B, S, D) results along S. The kernels that made them write there, if they can."""
        (batch, length, width), start = first.shape, _span(first)
        whole = self.empty((batch, length + second.shape[1], width), first.dtype)
        users = [one for one in self.steps if first.slot in one[1] or second.slot in one[1]]
        if batch > 1 or start % ALIGNMENT or any(type(step) is Call for step, _ in users):
            return self.call(torch.cat, [first, second], 1, into=whole)
        self._homes |= {first.slot: (whole.slot, 0), second.slot: (whole.slot, start)}
        for _, slots in users:
            slots.append(whole.slot)
        return whole

    def mark(self) -> tuple[Any, ...]:
        return len(self.steps), len(self._buffers), len(self.checks), self.chosen.copy()

    def rewind(self, mark: tuple[Any, ...]) -> None:
        """Forget all that was planned after `mark`."""
        steps, buffers, checks, self.chosen = mark
        del self.steps[steps:], self._buffers[buffers:], self.checks[checks:]

    def finish(self, result: Any) -> Plan:
        """Give each tensor its memory."""
        results: list[Any] = tensors_in(result)
        returned, buffers = {one.slot: one for one in results}, self._buffers
        apart = self._apart() if self._writes and self.has_memory else ()
        seen = {slot for step, slots in self.steps if type(step) is Call for slot in slots}
        scratch, size, own, written = len(buffers), 0, set(), []
        homes = list(zip(range(scratch + 1), repeat(0)))
        for slot in range(self._inputs, scratch):
            if slot in self._homes:
                homes[slot] = self._homes[slot]
                continue
            if given := self._writes.get(slot):
                if slot not in seen and given.is_dense:
                    homes[slot] = given.slot, 0
                    written.append(given.slot)
                    continue
                self.call(Tensor.copy_, given, self.reshape(buffers[slot], *given.shape))
            elif slot not in seen and slot in returned:  # it can be made in its final shape
                buffers[slot] = returned[slot]
            elif slot not in seen:  # what only kernels see shares one allocation
                homes[slot] = scratch, size
                size += -(-_span(buffers[slot]) // LINE) * LINE
                continue
            own.add(slot)
        steps = [self._allocate(StandIn(scratch, (size,), torch.uint8))] if size else []
        steps += self._scheduled(own, returned)
        if written:
            steps.append(MarkWritten(tuple(written)))
        stream, getter = partial(_stream, self._gpu), self._getter(result)
        return Plan(tuple(steps), tuple(homes), apart, stream, getter, self.chosen, self.checks)

    def _scheduled(self, own: set[int], returned: dict[int, StandIn]) -> list[Any]:
        """The steps, with each tensor that has memory of its `own` made late and dropped early."""
        steps: list[Any] = []
        unmade = own.copy()
        for index, (step, used) in enumerate(self.steps):
            if type(step) is Call:  # not after a launch, since the next may run beside it
                later = [slots for _, slots in self.steps[index + 1 :]]
                unmade.difference_update(step.results)
                step = step._replace(spent=tuple((own - unmade).difference(returned, *later)))
            for slot in unmade.intersection(used):
                steps.append(self._allocate(self._buffers[slot]))
                unmade.remove(slot)
            steps.append(step)
        return steps + [self._allocate(self._buffers[slot]) for slot in unmade]

    def _allocate(self, like: StandIn) -> Any:
        return Allocate(
            like.slot, like.shape, like.stride(), like.dtype, self.target.device, self._gpu
        )

    def _getter(self, result: Any) -> Callable[[Slots], Any]:
        """`filled`, with quicker ways for whole tensors."""
        if type(result) is StandIn and result is self._buffers[result.slot]:
            return itemgetter(result.slot)
        if type(result) is list and all(one is self._buffers[one.slot] for one in result):
            return lambda slots: [slots[one.slot] for one in result]
        return partial(filled, result)

    def _apart(self) -> tuple[tuple[int, int, int, int], ...]:
        """A buffer must not overlap another, nor an input that is needed after it is written."""
        written = {buffer.slot: _span(buffer) for buffer in self._writes.values()}
        spans = dict(enumerate(map(_span, self._buffers[: self._inputs]))) | written
        pairs: list[tuple[int, int, int, int]] = []
        for made, buffer in self._writes.items():
            slot, needed = buffer.slot, set(written)
            for index, (_, used) in enumerate(self.steps):
                if made in used:
                    needed.update(*[later for _, later in self.steps[index:]])
            others = [one for one in sorted(needed - {slot}) if spans.get(one) and spans[slot]]
            pairs += [(slot, other, -spans[other], spans[slot]) for other in others]
        return tuple(pairs)


def _slots(value: Any) -> list[int]:
    found: list[Any] = tensors_in(value)
    return [one.slot for one in found]


def _span(tensor: StandIn) -> int:
    """The bytes from its first element to the end of its last."""
    count = math.prod(tensor.shape)
    if count and tensor.strides:
        count = 1 + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True)
        )
    return count * tensor.dtype.itemsize


_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", int)  # a CPU's torch has none
