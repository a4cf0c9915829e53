"""Clocks. Each gives one sample at a time, so that contenders can take turns."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from narrowlab.runtime.device import cache_bytes, synchronize

Call = Callable[[], object]
Item = TypeVar("Item")

SAMPLE_US = 2000  # long against the resolution of either clock
MOST_CALLS = 1000  # in one sample
CACHE_MULTIPLE = 3
MOST_COPIES = 1024


def cold_copies(bytes_read: int, device: torch.device) -> int:
    """How many copies of its inputs a call must rotate through to find none of them cached."""
    return math.ceil(CACHE_MULTIPLE * cache_bytes(device) / bytes_read)


class Copies(Generic[Item]):
    """What cold calls rotate through. Each copy is made when it is first asked for."""

    def __init__(self, make: Callable[[], Item], first: Item | None = None) -> None:
        self.make, self.items = make, [make() if first is None else first]

    def __getitem__(self, index: int) -> Item:
        while len(self.items) <= index:
            self.items.append(self.make())
        return self.items[index]


class Clock(Protocol):
    def sample_us(self) -> float:
        """The mean time of a call in one short burst."""


class WallClock:
    """Back-to-back Python calls until the device is done, so the host's overhead counts."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self.calls, self.device = itertools.cycle(calls), device
        self.burst = 1
        self.sample_us()
        self.burst = _calls_per_sample(min(self.sample_us(), self.sample_us()))

    def sample_us(self) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        for call in itertools.islice(self.calls, self.burst):
            call()
        synchronize(self.device)
        return (time.perf_counter() - start) * 1e6 / self.burst


class DeviceClock:
    """Replays of a CUDA graph that holds whole rounds of the calls, so the host plays no part."""

    def __init__(self, calls: Sequence[Call], stream: torch.cuda.Stream, pool: Any) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.burst = WallClock(calls, stream.device).burst  # also warms up this stream
            self.burst += -self.burst % len(calls)
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin(pool)
            try:
                for call in itertools.islice(itertools.cycle(calls), self.burst):
                    call()
            finally:
                self.graph.capture_end()
        self.calls = calls  # the graph reads their tensors

    def sample_us(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay hides the launch of the second, and displaces the previous contender.
        self.graph.replay()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.burst


class Clocks:
    """Makes the clocks of one case. Their graphs never overlap, and so share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def kinds(device: torch.device) -> list[str]:
        return ["device", "wall"] if device.type == "cuda" else ["wall"]

    def make(self, kind: str, calls: Sequence[Call]) -> Clock:
        if kind == "device":
            return DeviceClock(calls, self.stream, self.pool)
        return WallClock(calls, self.device)


def _calls_per_sample(call_us: float) -> int:
    return min(math.ceil(SAMPLE_US / call_us), MOST_CALLS)
