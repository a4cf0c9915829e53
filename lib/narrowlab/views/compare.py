"""The report that compares two runs."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any, get_args

import pandas as pd

from narrowlab.results.comparison import REGRESSIONS, Change, Comparison, Verdict, differences
from narrowlab.results.costs import Shift
from narrowlab.results.frame import SPEEDUP, UNKNOWN
from narrowlab.results.labels import case_label, mode_label
from narrowlab.results.schema import Result, Row
from narrowlab.results.wording import count, few
from narrowlab.views import common
from narrowlab.views.columns import Spec, table
from narrowlab.views.figures import dots
from narrowlab.views.report import Page
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, percent

QUESTION = "What changed between two runs?"
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
ORDER = ("earlier", "later")


def draw(comparison: Comparison) -> Page:
    before, after = comparison.before, comparison.after
    frame = pd.DataFrame(map(_record, _worst_first(comparison.changes)))
    sections = {
        "changes": _changes(comparison, frame),
        "costs": _costs(comparison),
        "differences": _differences(before, after),
        "rows": _rows(frame),
    }
    finding, warnings = _finding(comparison), _warnings(comparison)
    context = f"{after.study}: " + " → ".join(_runs(comparison))
    return Page(after, QUESTION, finding, context, warnings, common.setup(after), sections)


def as_text(comparison: Comparison) -> str:
    """For a terminal, or the log of a CI job."""
    lines = [f"{which:<14}{run}" for which, run in zip(ORDER, _runs(comparison), strict=True)]
    lines += [
        f"{change.verdict:<14}{_name(change.row)} {_what(change, comparison.after.baseline)}"
        for change in _worst_first(comparison.having(*REGRESSIONS, "faster", "better"))
    ]
    differing = _differing(comparison.before, comparison.after)
    lines += [f"{'differs':<14}{name}: {old} → {new}" for name, old, new in differing]
    return "\n".join([*lines, *_warnings(comparison), _finding(comparison)])


def _runs(comparison: Comparison) -> Iterator[str]:
    for name, run in zip(comparison.names, (comparison.before, comparison.after), strict=True):
        facts = ", ".join(str(one) for one in map(run.environment.get, ("device", "date")) if one)
        yield name + f" ({facts})" * bool(facts)


def _finding(comparison: Comparison) -> str:
    shared = [one.verdict for one in comparison.changes if one.before and one.after]
    tally, between = Counter(shared), "from {} to {}".format(*comparison.names)
    counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS if tally[verdict])
    summary = f"{count(len(shared), 'row')} compared: {counts}."
    if alone := len(comparison.changes) - len(shared):
        summary += f" Not compared, being in one run only: {alone}."
    if bad := _worst_first(comparison.having(*REGRESSIONS)):
        worst = f"{_name(bad[0].row)} {_what(bad[0], comparison.after.baseline)}"
        return f"Regression {between}: {worst}. {summary}"
    if comparison.regressed:
        return f"The later run stopped early, {between}. {summary}"
    return f"No regression beyond {percent(comparison.threshold)} was found {between}. {summary}"


def _warnings(comparison: Comparison) -> list[str]:
    runs, found = (comparison.before, comparison.after), []
    if missing := [one.row for one in comparison.having("missing")]:
        total, names = len(comparison.before.select()), dict.fromkeys(x.contender for x in missing)
        cases = dict.fromkeys(case_label(one.case) for one in missing)
        found.append(
            f"MISSING: the later run lacks {len(missing)} of the earlier one's {total} measured "
            f"rows, so nothing is known of them: {few(names)}, on {few(cases, 2)}."
        )
    for which, run in zip(ORDER, runs, strict=True):
        found += [f"INCOMPLETE: the {which} run stopped early."] * (not run.complete)
        if run.hidden_error and not all(one.hidden_error for one in runs):
            found.append(f"Errors are not compared: in the {which} run, {run.hidden_error}.")
    old, new = (str(run.environment.get("date") or "") for run in runs)
    if new and new < old:
        found.append(f"The later run is the older one, from {new} against {old}. Are they swapped?")
    if drifts := [one.drift.value for one in comparison.having("drifted") if one.drift]:
        most = _longer(max(drifts, key=lambda speedup: abs(math.log(speedup))))
        found.append(
            f"{comparison.after.baseline} itself takes up to {most}, so suspect the machine or "
            f"torch. {count(len(drifts), 'row')} only drifted with it."
        )
    old, new = (str(run.environment.get("device")) for run in runs)
    return found + [f"The runs are from different devices: {old}, then {new}."] * (old != new)


def _name(row: Row) -> str:
    mode = mode_label(row.mode)
    return f"{row.contender} on {case_label(row.case)}" + f" ({mode})" * bool(mode)


def _what(change: Change, baseline: str) -> str:
    if change.verdict == "broken":
        return f"is now marked {change.row.status} ({change.row.reason})"
    if change.verdict in ("slower", "faster") and change.speedup:
        words = f"takes {_longer(change.speedup.value)}"
        if change.drift and change.row.contender != baseline and abs(change.drift.value - 1) > 0.01:
            words += f", while {baseline} takes {_longer(change.drift.value)}"
        return words
    moved = [one for one in change.shifts if one.is_worse == (change.verdict in REGRESSIONS)]
    return "has " + few(("{0} {2} where it had {1}".format(*_shown(one)) for one in moved), 2)


def _longer(speedup: float) -> str:
    return f"{abs(1 / speedup - 1):.1%} {'more' if speedup < 1 else 'less'} time"


def _shown(shift: Shift) -> tuple[str, str, str]:
    """Its name, and both its values."""
    unit = "percent" if shift.metric.endswith("error") or "drift" in shift.metric else "number"
    column = Column("", "size" if shift.metric.endswith("_bytes") else unit)
    return shift.metric, column.show(shift.before), column.show(shift.after)


def _costs(comparison: Comparison) -> Section:
    rows: dict[tuple[Value, ...], None] = {}  # once, though each clock has a row
    for change in _worst_first(comparison.changes):
        row = change.row
        mode = mode_label({k: v for k, v in row.mode.items() if k not in ("clock", "cache")})
        for shift in change.shifts:
            how = "worse" if shift.is_worse else "better"
            rows[row.contender, how, *_shown(shift), case_label(row.case), mode] = None
    titles = "Contender", "Now", "Metric", "Earlier", "Later", "Case", "Mode"
    text = f"Those that moved by more than {percent(comparison.threshold)} of their value."
    listed = Table("costs", list(map(Column, titles)), list(map(list, rows)))
    return Section("Errors, quality and memory", text, [listed])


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
        "interval lies outside, and otherwise inconclusive, which more iterations may settle. One "
        "that moved little more than the baseline did on that case has only drifted."
    )
    return Section("What moved", text, [figure])


def _differing(before: Result, after: Result) -> list[tuple[str, str, str]]:
    """Dates and measured ceilings always differ a little, and are left to the full table."""
    old, new = (
        {name: value for name, value in run.environment.items() if name not in ("date", "ceilings")}
        for run in (before, after)
    )
    found = [*differences(old, new), *differences(before.parameters, after.parameters)]
    return [(name, common.spell(old), common.spell(new)) for name, old, new in found]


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
    record["drift"] = change.drift and change.drift.value
    for which, one in pair.items():
        record[f"{which} µs"] = median(one.samples_us) if one and one.samples_us else None
        record[f"{which} error"] = one and one.metrics.get("rel_error")
    return record | {"reason": row.reason or " → ".join(kernels) * (len(kernels) > 1)}


def _rows(frame: pd.DataFrame) -> Section:
    columns: list[Spec] = ["contender", "Verdict", "case", "mode", "speedup"]
    columns += [("drift", "The baseline's", "ratio")]
    columns += [(name, name, ",.1f") for name in ("Earlier µs", "Later µs")]
    columns += ["Earlier error", "Later error", ("reason", "Reason, or change of kernel")]
    text = (
        "The worst first. Broken: it now fails, is wrong, or is skipped where it ran. Missing and "
        "new rows are in one run only, and untimed ones have no samples."
    )
    return Section("Every row", text, [table(frame, *columns, unit="percent")])
