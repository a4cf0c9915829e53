"""What every report has: its setup, its warnings, and what was not measured."""

from collections import Counter, defaultdict
from typing import Any

from narrowlab.results.labels import case_label, mode_label
from narrowlab.results.schema import CROWDED, Result, Row
from narrowlab.results.wording import count, few
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, size

CEILINGS = {
    "copy_gb_s": ("Copy ceiling", "GB/s"),
    **{f"tflops_{bits}": (f"GEMM ceiling, {bits}-bit", "TFLOP/s") for bits in (8, 4)},
    "tflops_16": ("GEMM ceiling, dense", "TFLOP/s"),
}


def context(result: Result) -> str:
    facts = _facts(result)
    versions = facts.get("versions", {})
    named = [
        f"{name} {versions[name]}" for name in ("torch", "triton", "torchao") if name in versions
    ]
    words = filter(None, [facts.get("device"), *named, facts.get("date")])
    return " · ".join(map(str, words)) or "Not started"


def _facts(result: Result) -> dict[str, Any]:
    return {name: value for name, value in result.environment.items() if value is not None}


def setup(result: Result) -> list[Table]:
    facts = _facts(result)
    ceilings = facts.pop("ceilings", {})
    nested = facts.pop("versions", {}) | facts.pop("features", {})
    rows: list[list[Value]] = [
        [name.removesuffix("_bytes"), size(value) if name.endswith("_bytes") else str(value)]
        for name, value in (facts | nested).items()
    ]
    rows += [
        [title, f"{ceilings[key]:,g} {unit}"]
        for key, (title, unit) in CEILINGS.items()
        if ceilings.get(key)
    ]
    parameters: list[list[Value]] = [
        [name, spell(value)] for name, value in result.parameters.items()
    ]
    tables = [
        Table("environment", [Column("Environment"), Column("Value")], rows),
        Table("parameters", [Column("Parameter"), Column("Value")], parameters),
    ]
    return [table for table in tables if table.rows]


def spell(value: Any, separator: str = ", ") -> str:
    if isinstance(value, list):
        return separator.join(spell(item, "×") for item in value)
    return "unset" if value is None else str(value)


def warnings(result: Result) -> list[str]:
    found = []
    if not result.complete:
        found.append(f"INCOMPLETE: the run stopped early, after {count(len(result.rows), 'row')}.")
    for status, phrase in (("failed", "INCOMPLETE: {} failed"), ("wrong", "Wrong results in {}")):
        if names := [row.contender for row in result.rows if row.status == status]:
            found.append(
                f"{phrase.format(count(len(names), 'row'))} ({few(dict.fromkeys(names))})."
            )
    if crowded := sum(CROWDED in row.flags for row in result.rows):
        found.append(f"Unreliable speeds: {count(crowded, 'row')} {CROWDED}.")
    if result.hidden_error:
        found.append(f"Errors too low: in this run's release, {result.hidden_error}.")
    return found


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
    columns = [Column(title) for title in ("Contender", "Status", "Where", "Reason")]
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
