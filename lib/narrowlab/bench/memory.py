"""The peak memory of a call."""

import ctypes
import gc
import threading
from collections.abc import Callable

import psutil
import torch

from narrowlab.bench.timing import Call
from narrowlab.runtime.device import synchronize

SAMPLED = "peak memory is sampled, so it is a lower bound"


def is_exact(device: torch.device) -> bool:
    return device.type == "cuda"


def extra_peak_bytes(call: Call, device: torch.device) -> int:
    """The most that `call` holds at once, beyond what was allocated before it."""
    gc.collect(1)
    synchronize(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = _cuda_bytes(device, "current")
        call()
        return _cuda_bytes(device, "peak") - before
    if device.type == "mps":
        return _sampled(call, torch.mps.current_allocated_memory)
    # glibc keeps freed pages, and reusing those would not show in the resident size.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    process = psutil.Process()
    return _sampled(call, lambda: process.memory_info().rss)


def _cuda_bytes(device: torch.device, which: str) -> int:
    """As requested: the blocks handed out are up to 1 MB larger, by what earlier calls left free.

    The cudaMallocAsync backend counts no requests.
    """
    kind = "requested" if torch.cuda.get_allocator_backend() == "native" else "allocated"
    return torch.cuda.memory_stats(device).get(f"{kind}_bytes.all.{which}", 0)


def _sampled(call: Call, used: Callable[[], int]) -> int:
    readings, done = [used()], threading.Event()

    def watch() -> None:
        while not done.wait(0.0005):
            readings.append(used())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
        readings.append(used())
    finally:
        done.set()
        watcher.join()
    return max(readings) - readings[0]
