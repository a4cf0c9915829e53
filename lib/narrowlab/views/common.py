"""What every report has: its setup, its warnings, what was not measured, and all the timings."""

from collections import Counter, defaultdict
from typing import Any

from narrowlab.results.ratios import Ratio, geomean_speedup, speedup
from narrowlab.results.schema import CONTROL, Result, Row
from narrowlab.results.wording import count, few
from narrowlab.views.labels import case_label, mode_label
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent, size

CEILINGS = {
    "copy_gb_s": ("Copy ceiling", "GB/s"),
    **{f"tflops_{bits}": (f"GEMM ceiling, {bits}-bit", "TFLOP/s") for bits in (8, 4)},
    "tflops_16": ("GEMM ceiling, dense", "TFLOP/s"),
}


def context(result: Result) -> str:
    facts = result.environment
    versions = facts.get("versions", {})
    named = [
        f"{name} {versions[name]}" for name in ("torch", "triton", "torchao") if name in versions
    ]
    return (
        " · ".join(filter(None, [facts.get("device"), *named, facts.get("date")])) or "Not started"
    )


def setup(result: Result) -> list[Table]:
    facts = dict(result.environment)
    ceilings, nested = (
        facts.pop("ceilings", {}),
        facts.pop("versions", {}) | facts.pop("features", {}),
    )
    rows: list[list[Value]] = [
        [name.removesuffix("_bytes"), size(value) if name.endswith("_bytes") else str(value)]
        for name, value in (facts | nested).items()
    ]
    rows += [
        [title, f"{ceilings[key]:,g} {unit}"]
        for key, (title, unit) in CEILINGS.items()
        if key in ceilings
    ]
    parameters: list[list[Value]] = [
        [name, _spell(value)] for name, value in result.parameters.items()
    ]
    tables = [
        Table("environment", [Column("Environment"), Column("Value")], rows),
        Table("parameters", [Column("Parameter"), Column("Value")], parameters),
    ]
    return [table for table in tables if table.rows]


def _spell(value: Any, separator: str = ", ") -> str:
    if isinstance(value, list):
        return separator.join(_spell(item, "×") for item in value)
    return "from the shapes or the model" if value is None else str(value)


def warnings(result: Result) -> list[str]:
    found = []
    if not result.complete:
        found.append(f"INCOMPLETE: the run stopped early, after {count(len(result.rows), 'row')}.")
    for status, phrase in (("failed", "INCOMPLETE: {} failed"), ("wrong", "Wrong results in {}")):
        if names := [row.contender for row in result.rows if row.status == status]:
            found.append(
                f"{phrase.format(count(len(names), 'row'))} ({few(dict.fromkeys(names))})."
            )
    return found


def noise(result: Result, twice: str | None = None) -> str:
    """What the contender entered `twice`, by default the baseline, scored against itself."""
    twice = twice or result.baseline
    by_mode: dict[str, list[tuple[Row, Row]]] = defaultdict(list)
    for row in result.select(CONTROL):
        by_mode[mode_label(row.mode)] += [
            (base, row) for base in result.select(twice, row.case, row.mode)
        ]
    pairs = next((pairs for _, pairs in sorted(by_mode.items()) if pairs), None)
    if not pairs:
        return ""
    value, low, high = geomean_speedup(pairs)
    return f"As a control, {twice} against itself gives {value:.3f}× ({low:.3f}–{high:.3f})."


def not_measured(result: Result) -> Section:
    groups: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in result.rows:
        if row.status != "ok":
            groups[row.contender, row.status, row.reason or ""].append(row)
    totals = Counter(row.contender for row in result.rows)
    rows: list[list[Value]] = [
        [name, status, "everything" if len(group) == totals[name] else _extent(group), reason]
        for (name, status, reason), group in groups.items()
    ]
    columns = [Column(title) for title in ("Format", "Status", "Where", "Reason")]
    text = (
        "Skipped: it cannot do this here. Failed: it raised, crashed or hung. "
        "Wrong: it disagreed with its reference, and so was not timed."
    )
    return Section("What was not measured, and why", text, [Table("not-measured", columns, rows)])


def _extent(rows: list[Row]) -> str:
    shared = {
        name: value
        for name, value in rows[0].mode.items()
        if name != "cache" and all(row.mode.get(name) == value for row in rows)
    }
    cases = dict.fromkeys(case_label(row.case) for row in rows)
    return "; ".join(filter(None, [mode_label(shared), few(cases, 1)]))


def timings(result: Result, rival: str | None = None, baseline: str | None = None) -> Section:
    baseline = baseline or result.baseline

    def against(row: Row, over: str = baseline, **amend: bool) -> Ratio | None:
        if (over, row.mode | amend) == (row.contender, row.mode):
            return None
        return speedup(result, row.contender, row.mode, [row.case], over, dict(amend))

    rows: list[list[Value]] = []
    for row in result.select():
        if (median := row.metrics.get("median_us")) is None:
            continue
        floor = row.metrics.get("floor_us")
        rows.append([
            row.contender,
            case_label(row.case),
            mode_label(row.mode),
            median,
            floor,
            None if floor is None else floor / median,
            row.metrics.get("tflops"),
            against(row, compiled=False),
            against(row, compiled=True) if row.mode.get("compiled") else None,
            against(row, rival) if rival else None,
            row.metrics.get("call_bytes"),
            row.metrics.get("rel_error"),
            row.metrics.get("gradient_error"),
            (row.impl or "") + (" (emulated)" if row.emulated else ""),
            row.worker,
            "; ".join(row.flags),
        ])  # fmt: skip
    columns = [
        *map(Column, ("Format", "Case", "Mode")),
        Column("Median µs", fixed(1)),
        Column("Floor µs", fixed(1)),
        Column("Share of floor", percent),
        Column("TFLOP/s", lambda value: f"{value:,.4g}"),
        *map(Column, (f"vs {baseline}", f"vs compiled {baseline}", f"vs {rival}")),
        Column("Memory of a call", size),
        Column("Output error", percent),
        Column("Gradient error", percent),
        *map(Column, ("Implementation", "Worker", "Flags")),
    ]
    flagged = Counter(flag for row in result.rows if row.samples_us for flag in row.flags)
    text = (
        "The floor is the time that the arithmetic or the bytes alone would take at this device's "
        "measured ceilings; its share is the floor over the median. Click a heading to sort. "
    ) + " ".join(f"{count(rows, 'row')} flagged: {flag}." for flag, rows in flagged.items())
    return Section("Every timing", text, [Table("timings", columns, rows)])
