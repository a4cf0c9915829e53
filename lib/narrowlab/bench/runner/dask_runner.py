"""What runs inside a dask worker: a `DeviceRunner` for each run that sends it cases."""

import fcntl
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from narrowlab.bench.runner.device_runner import Breakdown, DeviceRunner, Message
from narrowlab.bench.runner.hosts import Worker
from narrowlab.bench.runner.interleaved import Running

IDLE_S = 60  # then the measuring process ends, in case its client is gone for good


@dataclass
class Order:
    """One case, for any worker."""

    run: str
    case: bytes
    settled: set[str]
    variables: dict[str, str]  # for the environment of the measuring process


@dataclass
class Outcome:
    worker: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    log: bytes = b""
    breakdown: Breakdown | None = None


class Dismissed(Exception):
    """The run has ended, and nobody waits for its case."""


class DaskRunner:
    def __init__(self, log: Path, variables: dict[str, str], name: str) -> None:
        self.host = Worker(log, variables)
        self.runner, self.busy = DeviceRunner(self.host, name), threading.Lock()
        self.is_dismissed, self.timer = False, threading.Timer(IDLE_S, self.rest)

    def measure(self, order: Order) -> Outcome:
        case, outcome = pickle.loads(order.case), Outcome(self.runner.name, self.runner.facts)

        def collect(message: Message) -> None:
            self._check_wanted()
            if not isinstance(message, Running):
                outcome.messages.append(message)

        with self.busy, _alone_on(case.parameters.torch_device):
            self.timer.cancel()
            try:
                self._check_wanted()
                self.runner.measure(case, order.settled, collect)
            except (Breakdown, Dismissed) as error:
                self.host.close()
                outcome.breakdown = Breakdown(f"{error} (on {outcome.worker})")
            finally:
                self.timer = threading.Timer(IDLE_S, self.rest)
                self.timer.daemon = True
                self.timer.start()
            with self.host.log.open("ab+") as log:
                log.seek(0)
                outcome.log = log.read()
                log.truncate(0)
        return outcome

    def rest(self) -> None:
        """Give the device's memory back, unless a case is running."""
        if self.busy.acquire(blocking=False):
            try:
                self.host.close()
            finally:
                self.busy.release()

    def _check_wanted(self) -> None:
        if self.is_dismissed:
            raise Dismissed("the run has ended")


_RUNNERS: dict[tuple[str, str], DaskRunner] = {}  # by run and worker


def measure(order: Order) -> Outcome:
    from distributed import get_worker

    worker = get_worker()
    log = Path(worker.local_directory) / f"narrowlab-{order.run}.log"
    fresh = DaskRunner(log, order.variables, str(worker.name))
    return _RUNNERS.setdefault((order.run, worker.address), fresh).measure(order)


def dismiss(run: str, dask_worker: Any) -> None:
    """Stop the run's measuring process. The runner stays, to turn away cases still queued."""
    if runner := _RUNNERS.get((run, dask_worker.address)):
        runner.is_dismissed = True
        runner.host.kill()
        runner.rest()


@contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """Workers that share a GPU, or a machine's CPU, wait for each other. A dead one lets go."""
    is_cuda = device.type == "cuda"
    name = torch.cuda.get_device_properties(device).uuid if is_cuda else device.type
    with (Path(tempfile.gettempdir()) / f"narrowlab-{os.getuid()}-{name}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
