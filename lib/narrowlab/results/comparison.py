"""Two runs of one study, joined by case, contender and mode."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from narrowlab.results import store
from narrowlab.results.costs import Shift, shifts
from narrowlab.results.ratios import Ratio, geomean_speedup
from narrowlab.results.schema import Result, Row

THRESHOLD = 0.05
CHANGE_LEVEL = 99.9  # a run has hundreds of rows, and one false alarm fails a CI job
FEWEST_SAMPLES = 3  # with fewer, resampling sees too little of the noise
MOST_DRIFT = 1.25  # of the baseline's time; heat or a busy neighbour explains no more

# From the worst to the least notable. "untimed" rows have no samples, and are alike otherwise.
Verdict = Literal[
    "broken", "less accurate", "larger", "slower", "faster", "better", "drifted", "inconclusive",
    "same", "repaired", "missing", "new", "untimed",
]  # fmt: skip
REGRESSIONS: tuple[Verdict, ...] = ("broken", "less accurate", "larger", "slower")


class Change(NamedTuple):
    row: Row  # the later one, if there is one
    before: Row | None
    after: Row | None
    verdict: Verdict
    speedup: Ratio | None = None  # the earlier time over the later
    drift: Ratio | None = None  # the same for the baseline, on that case and in that mode
    shifts: tuple[Shift, ...] = ()


@dataclass
class Comparison:
    before: Result
    after: Result
    threshold: float
    changes: list[Change]
    names: tuple[str, str] = ("the earlier run", "the later run")

    def having(self, *verdicts: Verdict) -> list[Change]:
        return [change for change in self.changes if change.verdict in verdicts]

    @property
    def regressed(self) -> bool:
        """A run that stopped early counts, since what it left out may be what got worse."""
        return bool(self.having(*REGRESSIONS)) or not self.after.complete


def of_runs(before: Path, after: Path, threshold: float = THRESHOLD) -> Comparison:
    """Each is named by as much of its path as tells it from the other, since pages travel."""
    compared = compare(store.read(before), store.read(after), threshold)
    files = [store.result_path(run).resolve() for run in (before, after)]
    runs = [file.parent if file.name == store.RESULT_FILE else file for file in files]
    shared = os.path.commonpath([run.parent for run in runs])
    earlier, later = (run.relative_to(shared).as_posix() for run in runs)
    if runs[0].name != runs[1].name:
        earlier, later = runs[0].name, runs[1].name
    return replace(compared, names=(earlier, later))


def compare(before: Result, after: Result, threshold: float = THRESHOLD) -> Comparison:
    if before.study != after.study:
        raise ValueError(f"cannot compare a run of {before.study} with one of {after.study}")
    earlier, later = ({row.key: row for row in run.rows} for run in (before, after))
    if not any(row.status == "ok" and key in later for key, row in earlier.items()):
        differing = [name for name, *_ in differences(before.parameters, after.parameters)]
        hint = f"; they differ in {', '.join(differing)}" if differing else ""
        raise ValueError(f"the two runs share no measured case, contender and mode{hint}")
    changes: list[Change] = []
    for key, row in (earlier | later).items():
        old, new = earlier.get(key), later.get(key)
        if not (old and new and old.status == new.status == "ok"):
            changes += filter(None, [_by_status(row, old, new)])
            continue
        pairs = ((earlier.get(one), later.get(one)) for one in _baseline_keys(row, after.baseline))
        baseline = next(((a, b) for a, b in pairs if a and b and _is_timed(a, b)), None)
        change = _by_time(old, new, baseline, 1 + threshold)
        moved = shifts(old, new, threshold)
        if before.hidden_error != after.hidden_error:  # then their errors are not one measure
            moved = (one for one in moved if one.kind != "error")
        changes.append(_with_shifts(change, tuple(moved)))
    return Comparison(before, after, threshold, changes)


def _by_status(row: Row, before: Row | None, after: Row | None) -> Change | None:
    """None for a row that says nothing: one that neither run measured."""
    if before and before.status == "ok":
        return Change(row, before, after, "broken" if after else "missing")
    if after and after.status == "ok":
        return Change(row, before, after, "repaired" if before else "new")
    is_new_fault = after and row.status != "skipped" and (not before or before.status == "skipped")
    return Change(row, before, after, "broken") if is_new_fault else None


def _baseline_keys(row: Row, baseline: str) -> Iterator[str]:
    """In the row's own mode, or else eager."""
    for mode in (row.mode, row.mode | {"compiled": False}):
        yield Row(case=row.case, contender=baseline, mode=mode).key


def _is_timed(*rows: Row) -> bool:
    return all(row.samples_us and min(row.samples_us) > 0 for row in rows)


def _by_time(before: Row, after: Row, baseline: tuple[Row, Row] | None, margin: float) -> Change:
    if not _is_timed(before, after):
        has_samples = before.samples_us or after.samples_us
        return Change(after, before, after, "inconclusive" if has_samples else "untimed")
    pair = [(before, after)]
    ratio, drift = geomean_speedup(pair), baseline and geomean_speedup([baseline])
    is_enough = min(len(before.samples_us), len(after.samples_us)) >= FEWEST_SAMPLES
    verdict = _by_interval(ratio, margin) if is_enough else "inconclusive"
    if verdict in ("slower", "faster"):
        verdict = _by_interval(strict := geomean_speedup(pair, CHANGE_LEVEL), margin)
        has_drifted = drift and not drift.low <= 1 <= drift.high and verdict != "inconclusive"
        if drift and has_drifted and 1 / MOST_DRIFT < drift.value < MOST_DRIFT:
            beside = _by_interval(Ratio(*(end / drift.value for end in strict)), margin)
            verdict = "drifted" if beside != verdict else verdict
    return Change(after, before, after, verdict, ratio, drift)


def _with_shifts(change: Change, moved: tuple[Shift, ...]) -> Change:
    verdict, worse = change.verdict, {one.kind for one in moved if one.is_worse}
    if worse:
        verdict = "less accurate" if "error" in worse else "larger"
    elif moved and verdict not in ("slower", "faster"):
        verdict = "better"
    return change._replace(verdict=verdict, shifts=moved)


def _by_interval(speedup: Ratio, margin: float) -> Verdict:
    """A verdict needs the whole interval on its side."""
    if speedup.high < 1 / margin:
        return "slower"
    if speedup.low > margin:
        return "faster"
    return "same" if 1 / margin <= speedup.low and speedup.high <= margin else "inconclusive"


def differences(before: dict[str, Any], after: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name and both values of whatever differs, at any depth."""
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if isinstance(old or {}, dict) and isinstance(new or {}, dict) and (old or new):
            yield from differences(old or {}, new or {})
        elif old != new:
            yield name, old, new


def parse_threshold(value: Any) -> float:
    """Reads `5%` or `0.05`. A bare 5 could mean either, and would let every slowdown pass."""
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction < (math.inf if text.endswith("%") else 1):
        raise ValueError(f"threshold: {value!r} is not a positive share such as 5% or 0.05")
    return fraction
