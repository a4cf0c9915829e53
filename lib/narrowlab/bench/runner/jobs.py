"""The two things that a worker is asked to do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from narrowlab.bench import state
from narrowlab.bench.ceilings import Ceilings, measure_ceilings
from narrowlab.bench.environment import environment
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.interleaved import InterleavedTimer, release_memory

Send = Callable[[Any], None]


class Job(Protocol):
    def __call__(self, send: Send) -> None: ...


@dataclass
class Survey:
    """Sends the environment, with the device's ceilings."""

    device: torch.device
    dtype: torch.dtype

    def __call__(self, send: Send) -> None:
        with _on(self.device), state.preserved(self.device):
            send(environment(self.device) | {"ceilings": measure_ceilings(self.device, self.dtype)})
            release_memory()


@dataclass
class Measure:
    """Sends the rows of `case` whose keys are not `settled`."""

    case: CaseSpec
    ceilings: Ceilings
    settled: set[str]

    def __call__(self, send: Send) -> None:
        with _on(self.case.parameters.torch_device):
            InterleavedTimer(self.case, self.ceilings, send).run(self.settled)
            release_memory()


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
