"""The report that compares two runs."""

from collections import Counter
from statistics import median
from typing import Any, get_args

import pandas as pd

from narrowlab.results.comparison import Change, Comparison, Verdict, differences
from narrowlab.results.frame import SPEEDUP, UNKNOWN
from narrowlab.results.labels import case_label, mode_label
from narrowlab.results.schema import Result, Row
from narrowlab.results.wording import count
from narrowlab.views import common
from narrowlab.views.columns import Spec, table
from narrowlab.views.figures import dots
from narrowlab.views.report import Page
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, percent

QUESTION = "What changed between two runs?"
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def draw(comparison: Comparison) -> Page:
    before, after = comparison.before, comparison.after
    frame = pd.DataFrame(map(_record, _worst_first(comparison.changes)))
    sections = {
        "changes": _changes(comparison, frame),
        "differences": _differences(before, after),
        "rows": _rows(frame),
    }
    context = f"The later run of {after.study}: {common.context(after)}"
    finding, warnings = _finding(comparison), _warnings(before, after)
    return Page(after, QUESTION, finding, context, warnings, common.setup(after), sections)


def as_text(comparison: Comparison) -> str:
    """For a terminal, or the log of a CI job."""
    before, after = comparison.before, comparison.after
    lines = [
        f"{change.verdict:<8}{_name(change.row)} {_what(change)}"
        for change in _worst_first(comparison.having("broken", "slower", "faster"))
    ]
    lines += [f"differs {name}: {old} → {new}" for name, old, new in _differing(before, after)]
    return "\n".join([*lines, *_warnings(before, after), _finding(comparison)])


def _finding(comparison: Comparison) -> str:
    tally = Counter(change.verdict for change in comparison.changes)
    counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS if tally[verdict])
    summary = f"{count(len(comparison.changes), 'row')}: {counts}."
    if bad := _worst_first(comparison.having("broken", "slower")):
        return f"Regression: {_name(bad[0].row)} {_what(bad[0])}. In all, {summary}"
    if comparison.regressed:
        return f"The later run stopped early, and leaves {summary}"
    return f"No regression beyond {percent(comparison.threshold)} was found in {summary}"


def _warnings(before: Result, after: Result) -> list[str]:
    found = [
        f"INCOMPLETE: the {which} run stopped early."
        for which, run in (("earlier", before), ("later", after))
        if not run.complete
    ]
    old, new = (run.environment.get("device") for run in (before, after))
    return found + [f"The runs are from different devices: {old}, then {new}."] * (old != new)


def _name(row: Row) -> str:
    mode = mode_label(row.mode)
    return f"{row.contender} on {case_label(row.case)}" + f" ({mode})" * bool(mode)


def _what(change: Change) -> str:
    if not change.speedup:
        return f"is now marked {change.row.status} ({change.row.reason})"
    longer = 1 / change.speedup.value - 1
    return f"takes {abs(longer):.1%} {'more' if longer > 0 else 'less'} time"


def _worst_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda one: (VERDICTS.index(one.verdict), one.speedup or (1, 1, 1)))


def _changes(comparison: Comparison, frame: pd.DataFrame) -> Section:
    title = "Speed of the later run over the earlier, one mark a row, right is better"
    margin = 1 + comparison.threshold
    if figure := dots(frame, title, "speedup", by="Verdict"):
        figure.add_vrect(1 / margin, margin, fillcolor="#f0f2f6", line_width=0, layer="below")
    text = (
        f"The band is ±{percent(comparison.threshold)}, and whiskers are 95% intervals. A row is "
        "the same if its interval lies inside the band, slower or faster if even its 99.9% "
        "interval lies outside, and otherwise inconclusive, which more iterations may settle. If "
        "the baseline moved as well, suspect the machine."
    )
    return Section("What moved", text, [figure])


def _differing(before: Result, after: Result) -> list[tuple[str, str, str]]:
    """Dates and measured ceilings always differ a little, and are left to the full table."""
    old, new = (
        {name: value for name, value in run.environment.items() if name not in ("date", "ceilings")}
        for run in (before, after)
    )
    found = [*differences(old, new), *differences(before.parameters, after.parameters)]
    return [(name, _spell(old), _spell(new)) for name, old, new in found]


def _spell(value: Any) -> str:
    return "unset" if value is None else str(value)


def _differences(before: Result, after: Result) -> Section:
    old, new = (
        {str(name): value for table in common.setup(run) for name, value in table.rows}
        for run in (before, after)
    )
    rows: list[list[Value]] = [list(difference) for difference in differences(old, new)]
    listed = Table("differences", list(map(Column, ("What", "Earlier", "Later"))), rows)
    text = "The environment and the parameters, where they differ. Any of these may be the cause."
    return Section("What else differs", text, [listed])


def _record(change: Change) -> dict[str, Any]:
    row, pair = change.row, {"Earlier": change.before, "Later": change.after}
    kernels = dict.fromkeys(one.impl for one in pair.values() if one and one.impl)
    record: dict[str, Any] = {"Verdict": change.verdict, "contender": row.contender}
    record |= {"case": case_label(row.case), "mode": mode_label(row.mode)}
    record |= zip(SPEEDUP, change.speedup or UNKNOWN, strict=True)
    for which, one in pair.items():
        record[f"{which} µs"] = median(one.samples_us) if one and one.samples_us else None
        record[f"{which} error"] = one and one.metrics.get("rel_error")
    return record | {"reason": row.reason or " → ".join(kernels) * (len(kernels) > 1)}


def _rows(frame: pd.DataFrame) -> Section:
    columns: list[Spec] = ["Verdict", "contender", "case", "mode", "speedup"]
    columns += [(name, name, ",.1f") for name in ("Earlier µs", "Later µs")]
    columns += ["Earlier error", "Later error", ("reason", "Reason, or change of kernel")]
    text = (
        "The worst first. Broken: it now fails, is wrong, or is skipped where it ran. Missing and "
        "new rows are in one run only, and untimed ones have no samples."
    )
    return Section("Every row", text, [table(frame, *columns, unit="percent")])
