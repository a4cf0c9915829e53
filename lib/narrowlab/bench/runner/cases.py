"""What a study hands to the runner."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from narrowlab.bench.parameters import Parameters
from narrowlab.bench.timing import Call, Clocks
from narrowlab.results.schema import Labels, Row


class Skipped(Exception):
    """The contender cannot do this here, through no fault."""


class Wrong(Exception):
    """The contender disagrees with its reference, by a relative `error` if that is known."""

    def __init__(self, reason: str, error: float = math.nan) -> None:
        super().__init__(reason)
        self.metrics = {"kernel_error": error} if math.isfinite(error) else {}


@dataclass(frozen=True)
class Entry:
    """A contender in one mode. A timed entry gives a row for each cache and clock."""

    contender: str
    mode: Labels
    timed: bool = True
    every_clock: bool = True  # or only the best that the device has
    passes: tuple[str, ...] = ()  # timed by a `Stopwatch` instead, with a row for each


@dataclass
class Workload:
    """What to time, and the work that it must at least do."""

    call: Callable[[int], Call]  # on the copy of its inputs with that index
    bytes_read: int
    bytes_written: int
    flops: dict[int, float]  # by operand width


@dataclass
class Stopwatch:
    """Work so long that one call is a sample, and that times its own passes."""

    sample_us: Callable[[], dict[str, float]]  # by pass
    flops: dict[str, dict[int, float]]  # by pass and operand width


@dataclass
class Checked:
    """An entry that has passed its checks."""

    impl: str
    emulated: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    workload: Workload | Stopwatch | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # PNGs, kept beside the result
    identical: bool = False
    unmeasured: dict[str, str] = field(default_factory=dict)  # metrics, each with the reason


class Bench(Protocol):
    """A case's tensors and models, which exist only while it runs."""

    def check(self, entry: Entry) -> Checked:
        """Build the entry and verify it. Raises `Skipped` or `Wrong`."""


@dataclass
class CaseSpec:
    """One problem, and everyone who takes it on."""

    labels: Labels
    parameters: Parameters
    entries: list[Entry]
    bench: Callable[[], Bench]

    def rows(self, entry: Entry) -> list[Row]:
        """The entry's rows, still empty."""
        extras: list[Labels] = [{}]
        if entry.passes:
            extras = [{"pass": name, "clock": "wall"} for name in entry.passes]
        elif entry.timed:
            cache = self.parameters.cache
            caches = ["cold", "warm"] if cache == "both" else [cache]
            clocks = Clocks.kinds(self.parameters.torch_device)[: None if entry.every_clock else 1]
            extras = [{"cache": cache, "clock": clock} for cache in caches for clock in clocks]
        return [
            Row(case=self.labels, contender=entry.contender, mode=entry.mode | extra)
            for extra in extras
        ]

    def blank_rows(self) -> dict[str, Row]:
        """Those of every entry, by key."""
        return {row.key: row for entry in self.entries for row in self.rows(entry)}
