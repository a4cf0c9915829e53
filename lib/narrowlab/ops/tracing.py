"""Seeing which implementations ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from narrowlab.runtime.device import imitated
from narrowlab.runtime.plan import Plan, Slots


class FallbackWarning(UserWarning):
    """A device is running slower code than it should."""


@dataclass
class Trace:
    reference_only: bool
    runs: list[tuple[Plan, Slots]] | None  # if they are kept, which keeps their tensors too
    chosen: dict[str, Any] = field(default_factory=dict)  # the `Impl` of each op

    @property
    def emulated(self) -> bool:
        return any(impl.emulated for impl in self.chosen.values())

    def __str__(self) -> str:
        text = ", ".join(f"{op}={impl.name}" for op, impl in self.chosen.items())
        on_gpu = any(impl.device == "cuda" for impl in self.chosen.values())
        return f"{text} (as {imitated()})" if on_gpu and imitated() else text


# Shared by all threads on purpose: autograd runs the backward pass on one of its own.
traces: list[Trace] = []


@contextmanager
def trace(*, reference_only: bool = False, keep_runs: bool = False) -> Iterator[Trace]:
    """Record what each op chooses, optionally holding all of them to their references."""
    traces.append(Trace(reference_only, [] if keep_runs else None))
    try:
        yield traces[-1]
    finally:
        traces.pop()
