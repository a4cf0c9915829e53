"""Whether other programs take the cores that a CPU's timings need."""

import time

import psutil
import torch

SHORTEST_S = 0.2  # the system counts in hundredths
TOLERATED_CORES = 0.3


class Neighbours:
    """From when it is made. Threads that wait for one another can lose tenfold to a busy core."""

    def __init__(self) -> None:
        self.start, self.used = time.monotonic(), _others_seconds()

    def have_crowded(self) -> bool:
        elapsed = time.monotonic() - self.start
        spare = max((psutil.cpu_count() or 1) - torch.get_num_threads(), 0)
        taken = _others_seconds() - self.used
        return bool(elapsed >= SHORTEST_S and taken > (spare + TOLERATED_CORES) * elapsed)


def _others_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system - time.process_time())
