"""Timing the calls of a denoiser within a longer piece of work."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from narrowlab.runtime.device import synchronize


def time_us(
    work: Callable[[nn.Module], object], denoiser: nn.Module, device: torch.device
) -> tuple[float, float]:
    """All of `work(denoiser)` by the wall clock, and the median call of the denoiser within it."""
    marks: list[Any] = []

    def mark(*_: Any) -> None:
        marks.append(_now(device))

    with denoiser.register_forward_pre_hook(mark), denoiser.register_forward_hook(mark):
        synchronize(device)
        start = time.perf_counter()
        work(denoiser)
        synchronize(device)
        whole_us = (time.perf_counter() - start) * 1e6
    steps_ms = [
        begin.elapsed_time(end) if device.type == "cuda" else (end - begin) * 1e3
        for begin, end in list(pairwise(marks))[::2]
    ]
    return whole_us, statistics.median(steps_ms) * 1e3


def _now(device: torch.device) -> Any:
    if device.type == "cuda":  # waiting here would empty the queue between the steps
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
    synchronize(device)
    return time.perf_counter()
