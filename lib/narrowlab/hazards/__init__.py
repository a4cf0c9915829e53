"""Does a format go wherever a frozen `nn.Linear` goes? For `check_format`, and for our tests."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from narrowlab.bench import state
from narrowlab.bench.parameters.common import parse_device
from narrowlab.bench.runner import Skipped, Wrong
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import resolve
from narrowlab.hazards import gpu, models, numbers, order, usage
from narrowlab.hazards.subject import Subject
from narrowlab.results.wording import describe
from narrowlab.runtime.device import synchronize

# Each raises, or says what it saw.
CHECKS: dict[str, Callable[[Subject], str]] = {
    "Round trip": numbers.round_trip,
    "Second rounding": numbers.second_rounding,
    "Product": numbers.product,
    "Shapes": numbers.shapes,
    "Layout": numbers.layout,
    "Zeros": numbers.zeros,
    "Range": numbers.magnitudes,
    "Bad token": numbers.bad_token,
    "Old memory": numbers.old_memory,
    "Life cycle": usage.life_cycle,
    "Stored tensors": usage.stored_tensors,
    "Modes": usage.modes,
    "Compile": usage.compiles,
    "Structure": models.structure,
    "Walkers": models.walkers,
    "Adapters": models.adapters,
    "Order": order.orders,
    "Files": usage.files,
    "Global state": usage.global_state,
    "Worker": usage.travels,
    # Last, since a fault in these can leave the GPU unusable.
    "Launch": gpu.launch,
    "Size": gpu.size,
}


class Verdict(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Verdicts(dict[str, Verdict]):
    """By hazard. It prints as a table."""

    def __init__(self, title: str, verdicts: dict[str, Verdict]) -> None:
        super().__init__(verdicts)
        self.title = title

    @property
    def failed(self) -> list[str]:
        return [hazard for hazard, verdict in self.items() if verdict.status == "failed"]

    def __repr__(self) -> str:
        counts = Counter(verdict.status for verdict in self.values())
        summary = ", ".join(f"{number} {status}" for status, number in counts.items())
        lines = [
            f"{hazard:<15} {status.upper() if status == 'failed' else status:<8} {detail}"
            for hazard, (status, detail) in self.items()
        ]
        return "\n".join([f"{self.title}: {summary}", *lines])


def check_format(format: Any, device: str | torch.device = "auto") -> Verdicts:
    """Try `format` on the inputs and in the settings where quantized layers tend to go wrong.

    It runs in this process, on the best device unless another is named, and changes nothing.
    """
    resolved, where = resolve(format), torch.device(parse_device(device))
    if isinstance(resolved, Library):
        raise ValueError(f"{resolved.name} is {resolved.library}'s; check a format of your own")
    subject = Subject(resolved, where)
    verdicts = {hazard: _verdict(check, subject) for hazard, check in CHECKS.items()}
    return Verdicts(f"{resolved.name} on {where}", verdicts)


def run(check: Callable[[Subject], str], subject: Subject) -> str:
    """What `check` saw. Raises `Skipped`, or whatever shows that the format fails it."""
    with state.preserved(subject.device), warnings.catch_warnings(), subject.current():
        warnings.filterwarnings("ignore", "left unquantized|merging into")
        subject.restart()
        torch.manual_seed(0)
        detail = check(subject)
        synchronize(subject.device)
    return detail


def _verdict(check: Callable[[Subject], str], subject: Subject) -> Verdict:
    try:
        detail = run(check, subject)
    except Skipped as reason:
        return Verdict("skipped", str(reason))
    except Exception as error:
        cause = str(error) if isinstance(error, Wrong) else describe(error)
        return Verdict("failed", f"{subject.trying}: {cause}" if subject.trying else cause)
    return Verdict("passed", detail)
