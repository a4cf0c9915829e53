"""One case: check every entry, then time them all in turns. This runs in the worker."""

import gc
import random
import statistics
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from narrowlab.bench import state, timing
from narrowlab.bench.ceilings import Ceilings, floor_us
from narrowlab.bench.neighbours import Neighbours
from narrowlab.bench.runner.cases import (
    Bench,
    CaseSpec,
    Checked,
    Entry,
    Skipped,
    Stopwatch,
    Workload,
    Wrong,
)
from narrowlab.results.schema import CROWDED, Row, Status
from narrowlab.results.wording import describe
from narrowlab.runtime.device import cache_bytes, synchronize

BEATS_FLOOR = "faster than the floor from this device's measured ceilings"
PARTLY_WARM = "too small to be rotated out of the cache, so partly warm"


@dataclass
class Running:
    """Sent before each step. If the worker then dies or hangs, these rows are to blame."""

    keys: list[str]
    activity: str


@dataclass
class Files:
    """Sent before the rows that name them."""

    contents: dict[str, bytes]


@dataclass
class Sampler:
    """One call of `sample_us` gives a sample for each of `rows`."""

    rows: list[Row]
    sample_us: Callable[[], list[float]]
    work: list[tuple[dict[int, float], int]]  # each row's flops, and the bytes that it must move


class Poisoned(Exception):
    """The device can no longer be trusted in this process."""


Send = Callable[[Running | Files | Row], None]


class InterleavedTimer:
    def __init__(self, case: CaseSpec, ceilings: Ceilings, send: Send) -> None:
        self.case, self.ceilings, self.send = case, ceilings, send
        self.device = case.parameters.torch_device
        self.clocks = timing.Clocks(self.device)
        self.timed: dict[str, Sampler] = {}  # by the key of its first row

    @cached_property
    def bench(self) -> Bench:
        """Made inside an entry's step, so that running out of memory here fails rows too."""
        return self.case.bench()

    def run(self, settled: Collection[str]) -> None:
        """Send a row for everything in the case that is not `settled`."""
        for entry in self.case.entries:
            if rows := [row for row in self.case.rows(entry) if row.key not in settled]:
                self._prepare(entry, rows)
        with state.preserved(self.device), _collector_paused(), torch.no_grad():
            neighbours = Neighbours()
            self._take_turns()
        is_crowded = self.device.type == "cpu" and neighbours.have_crowded()
        for turn in self.timed.values():
            for row, work in zip(turn.rows, turn.work, strict=True):
                self._summarize(row, *work)
                row.flags += [CROWDED] * is_crowded
                self.send(row)

    def _prepare(self, entry: Entry, rows: list[Row]) -> None:
        workload = None
        with self._step(rows, "checking", state.preserved(self.device)):
            checked = self.bench.check(entry)
            _describe(rows, checked)
            workload = checked.workload
            if checked.files:
                self.send(Files(checked.files))
        if isinstance(workload, Stopwatch):
            if rows[0].status == "ok":
                self.timed[rows[0].key] = _stopwatch_turn(rows, workload)
            return
        for row in rows:
            if row.status != "ok":
                continue
            if workload is None:
                self.send(row)
                continue
            with self._step([row], "preparing", state.preserved(self.device)), torch.no_grad():
                self.timed[row.key] = self._clock_turn(row, workload)

    def _clock_turn(self, row: Row, workload: Workload) -> Sampler:
        copies = 1
        if row.mode["cache"] == "cold":
            copies = timing.cold_copies(workload.bytes_read, self.device)
            if copies > timing.MOST_COPIES:
                copies = timing.MOST_COPIES
                row.flags.append(PARTLY_WARM)
        row.metrics["copies"] = copies
        calls = [workload.call(index) for index in range(copies)]
        clock = self.clocks.make(str(row.mode["clock"]), calls)
        moved = workload.bytes_read + workload.bytes_written
        if row.mode["cache"] == "warm" or PARTLY_WARM in row.flags:
            moved = max(0, moved - cache_bytes(self.device))
        else:  # an output is reused from call to call, and may never leave the cache
            moved -= min(workload.bytes_written, cache_bytes(self.device))
        return Sampler([row], lambda: [clock.sample_us()], [(workload.flops, moved)])

    def _take_turns(self) -> None:
        parameters = self.case.parameters
        order = random.Random(parameters.seed)
        for lap in range(-parameters.warmup, parameters.iterations):
            for key in order.sample(list(self.timed), len(self.timed)):
                turn = self.timed[key]
                with self._step(turn.rows, "timing", state.preserved_flags()):
                    samples = turn.sample_us()
                    if lap >= 0:
                        for row, sample in zip(turn.rows, samples, strict=True):
                            row.samples_us.append(float(f"{sample:.5g}"))

    @contextmanager
    def _step(
        self, rows: list[Row], activity: str, guard: AbstractContextManager[None]
    ) -> Iterator[None]:
        """Announce a step, and turn whatever goes wrong in it into its rows' status."""
        self.send(Running([row.key for row in rows], activity))
        try:
            with guard:
                yield
                synchronize(self.device)
        except (Exception, SystemExit) as error:
            self._settle(rows, error)
            if isinstance(error, timing.BrokenCapture) or not _is_healthy(self.device):
                raise Poisoned(describe(_first_cause(error))) from None
            _let_go(error)
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                release_memory()

    def _settle(self, rows: list[Row], error: BaseException) -> None:
        status: Status = "failed"
        if isinstance(cause := _first_cause(error), Skipped | Wrong | timing.Uncapturable):
            status, reason = "wrong" if isinstance(cause, Wrong) else "skipped", str(cause)
        else:
            traceback.print_exception(error)
            reason = describe(cause)
        metrics = cause.metrics if isinstance(cause, Wrong) else {}
        for row in rows:
            self.timed.pop(row.key, None)
            blank = {"case": row.case, "contender": row.contender, "mode": row.mode}
            row.status = status
            outcome = {"status": status, "reason": reason, "metrics": metrics}
            self.send(Row.model_validate(blank | outcome))

    def _summarize(self, row: Row, flops: dict[int, float], moved: int) -> None:
        median, floor = statistics.median(row.samples_us), floor_us(self.ceilings, flops, moved)
        row.metrics |= {
            "median_us": round(median, 3),
            "p95_us": round(float(np.percentile(row.samples_us, 95)), 3),
            "floor_us": float(f"{floor:.4g}"),
            "tflops": float(f"{sum(flops.values()) / median / 1e6:.4g}"),
        }
        if median < floor:
            row.flags.append(BEATS_FLOOR)


def _stopwatch_turn(rows: list[Row], stopwatch: Stopwatch) -> Sampler:
    passes = [str(row.mode["pass"]) for row in rows]

    def sample_us() -> list[float]:
        times = stopwatch.sample_us()
        return [times[name] for name in passes]

    return Sampler(rows, sample_us, [(stopwatch.flops[name], 0) for name in passes])


def _describe(rows: list[Row], checked: Checked) -> None:
    numbers = [
        *checked.metrics.values(),
        *(x for series in checked.series.values() for x in series),
    ]
    if not np.isfinite(numbers).all():
        raise Wrong("its results hold NaN or infinity")
    for row in rows:
        row.impl, row.emulated, row.series = checked.impl, checked.emulated, checked.series
        row.metrics = {**checked.metrics, **dict.fromkeys(checked.unmeasured)}
        row.flags, row.artifacts = list(checked.flags), list(checked.files)
        row.identical, row.unmeasured = checked.identical, checked.unmeasured


def _first_cause(error: BaseException) -> BaseException:
    """Cleaning up after a GPU error raises further ones, which say less."""
    while error.__context__ and isinstance(error, timing.BrokenCapture | torch.AcceleratorError):
        error = error.__context__
    return error


def _let_go(error: BaseException | None) -> None:
    """Drop what the frames of a failed step hold.

    Besides tensors, that can be a checkpoint whose hooks would catch every later backward pass.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _is_healthy(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
