"""What a plan knows of a tensor: its layout, and the slot that will hold it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # of the addresses that kernels take


class StandIn:
    """Planners take it for a `Tensor`, whose layout and views it has. A meta tensor would serve,
    but costs more to make and to read.
    """

    __slots__ = ("dtype", "is_dense", "offset", "shape", "skew", "slot", "strides")

    def __init__(
        self,
        slot: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        strides: tuple[int, ...] | None = None,  # None if it is contiguous
        offset: int = 0,  # in bytes, from the start of the slot's tensor
        skew: int = 0,  # of that start, from the alignment
    ) -> None:
        self.slot, self.shape, self.dtype = slot, shape, dtype
        self.strides, self.offset, self.skew = strides, offset, skew
        self.is_dense = strides is None and (skew + offset) % ALIGNMENT == 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return self.strides is None

    def stride(self) -> tuple[int, ...]:
        strides, step = [], 1
        for size in reversed(self.shape):
            strides.append(step)
            step *= size or 1
        return self.strides or tuple(reversed(strides))

    def viewed(self, function: Callable[..., Tensor], *arguments: Any) -> "StandIn":
        """Through any of torch's views."""
        with torch._C._DisableTorchDispatch():  # a mode must see a first call as it sees any other
            meta = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
            view = function(meta, *arguments)
        strides = None if view.is_contiguous() else view.stride()
        offset = self.offset + int(view.storage_offset()) * view.itemsize
        return StandIn(self.slot, tuple(view.shape), view.dtype, strides, offset, self.skew)

    def view(self, *arguments: Any) -> "StandIn":
        return self.viewed(Tensor.view, *arguments)

    def expand(self, *shape: Any) -> "StandIn":
        return self.viewed(Tensor.expand, *shape)

    def __getitem__(self, index: Any) -> "StandIn":
        return self.viewed(Tensor.__getitem__, index)

    def of(self, slots: list[Any]) -> Tensor:
        """The real tensor. Its elements must have the size of the slot's."""
        whole = slots[self.slot]
        whole = whole if whole.dtype == self.dtype else whole.view(self.dtype)
        if self.strides is None and whole.is_contiguous():
            if whole.shape == self.shape:
                return whole
            if whole.numel() == self.numel():
                return whole.view(self.shape)
        elif (whole.shape, whole.stride()) == (self.shape, self.strides):
            return whole
        start = whole.storage_offset() + self.offset // self.itemsize
        return whole.as_strided(self.shape, self.stride(), start)
