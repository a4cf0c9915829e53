"""The words of a finding: on what hardware, by which clock, at which sizes, and at what cost.

Cases whose outcomes differ are never averaged. They are named apart, each with its range.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from narrowlab.results.schema import Result
from narrowlab.results.wording import few
from narrowlab.views.tables import percent, size, times

CLOCKS = {"device": "in device time", "wall": "by the wall clock"}
SIZES = ("M", "rows", "tokens")  # the axes that decide a winner more often than any other
MEMORIES: dict[str, tuple[Callable[[float], str], str]] = {
    "bits_per_weight": (lambda bits: f"{bits:.1f}".removesuffix(".0"), "bits a weight"),
    "resident_bytes": (size, "of weights"),
    "peak_bytes": (size, "at its peak"),
    "call_bytes": (size, "a call"),
}
FEW_CASES = 4  # so few are named one by one, if no axis tells them apart


class Region(NamedTuple):
    where: str  # such as "at M = 1 to 16"
    outcomes: list[Any]  # several if no axis tells them apart, the most common first
    rows: pd.DataFrame


def setting(result: Result, rows: pd.DataFrame) -> str:
    """How a finding starts: `On NVIDIA H200, in device time,`."""
    device, clock = result.environment.get("device"), CLOCKS.get(next(iter(rows.clock), ""))
    words = "".join(f"{one}, " for one in (device and f"on {device}", clock) if one).strip()
    return words[:1].upper() + words[1:] or "Here,"


def span(values: Iterable[float], show: Callable[[float], str] = times) -> str:
    """From the least to the most, or one value if those read the same."""
    known = [one for one in values if pd.notna(one)]
    return " to ".join(dict.fromkeys(show(end(known)) for end in (min, max))) if known else ""


def cost(rows: pd.DataFrame) -> str:
    """The worst error among `rows`, and their memory by the most telling measure that they have."""
    errors, words = rows.error.dropna(), []
    if len(errors):
        most = "up to " * (percent(errors.min()) != percent(errors.max()))
        words.append(f"{most}{percent(errors.max())} output error")
    for name, (show, unit) in MEMORIES.items():
        if amount := span(rows.get(name, ()), show):
            return " and ".join([*words, f"{amount} {unit}"])
    return "".join(words)


def gains(rows: pd.DataFrame, ratio: str, over: str) -> str:
    """One contender's `ratio` where it wins, and where it does not, with a row for each case."""
    rows = rows.dropna(subset=ratio)
    found = regions(rows, list(rows[ratio] > 1))
    return ", ".join(
        f"{span(one.rows[ratio])}{f' {over}' * (one is found[0])} {one.where}" for one in found
    )


def regions(rows: pd.DataFrame, outcomes: Sequence[Any]) -> list[Region]:
    """`rows`, one for each case, split along the axis that best explains their `outcomes`."""
    if not len(rows):
        return []
    axes = list(rows)[: list(rows).index("contender")]
    axes = sorted(
        (one for one in axes if rows[one].notna().all()), key=lambda one: one not in SIZES
    )
    varying = [one for one in axes if rows[one].nunique() > 1 or (one in SIZES and len(rows) > 1)]
    seen = {axis: _outcomes_by(rows[axis], outcomes) for axis in (*varying, "case")}
    mixed = {axis: sum(len(at[one]) > 1 for one in rows[axis]) for axis, at in seen.items()}
    axis = min(varying, key=mixed.__getitem__, default="case")
    if mixed[axis] and len(rows) <= FEW_CASES:
        axis = "case"
    order = list(seen[axis])
    is_number = axis != "case" and not any(isinstance(one, str | bool) for one in order)
    runs: dict[frozenset[Any], list[list[Any]]] = defaultdict(list)
    for kind, run in groupby(sorted(order) if is_number else order, seen[axis].__getitem__):
        runs[kind].append(list(run))
    found = []
    for parts in runs.values():
        values = [one for run in parts for one in run]
        inside = rows[axis].isin(values)
        tally = Counter(one for one, is_in in zip(outcomes, inside, strict=True) if is_in)
        where = f"on {few(map(str, values))}" if any(map(str, values)) else "here"
        if is_number:
            where = f"at {axis} = " + " and ".join(span(run, str) for run in parts)
        found.append(Region(where, [one for one, _ in tally.most_common()], rows[inside]))
    return found


def _outcomes_by(values: Iterable[Any], outcomes: Sequence[Any]) -> dict[Any, frozenset[Any]]:
    found: dict[Any, set[Any]] = defaultdict(set)
    for value, outcome in zip(values, outcomes, strict=True):
        found[value].add(outcome)
    return {value: frozenset(kinds) for value, kinds in found.items()}
