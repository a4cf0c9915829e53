"""The report that compares two runs."""

from collections import Counter
from statistics import median
from typing import Any, get_args

import plotly.graph_objects as go

from narrowlab.results.comparison import Change, Comparison, Verdict, differences
from narrowlab.results.labels import case_label, mode_label
from narrowlab.results.schema import Result, Row
from narrowlab.results.wording import count
from narrowlab.views import charts, common
from narrowlab.views.charts import Trace, plain
from narrowlab.views.report import Page
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, percent

QUESTION = "What changed between two runs?"
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
MARKS: dict[Verdict, tuple[str, str]] = {
    "same": ("#7b8494", "circle"),
    "inconclusive": ("#e8a010", "circle-open"),
    "faster": ("#12a37f", "triangle-right"),
    "slower": ("#b3192f", "triangle-left"),
}


def draw(comparison: Comparison) -> Page:
    before, after = comparison.before, comparison.after
    sections = {
        "changes": _changes(comparison),
        "differences": _differences(before, after),
        "rows": _rows(comparison),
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


def _changes(comparison: Comparison) -> Section:
    timed = [change for change in comparison.changes if change.speedup]
    names = list(dict.fromkeys(change.row.contender for change in timed))
    margin = 1 + comparison.threshold
    band = {"type": "rect", "x0": 1 / margin, "x1": margin, "y0": 0, "y1": 1, "yref": "paper"}
    figure = charts.chart(
        "Speed of the later run over the earlier, one mark a row, right is better",
        {"all": _marks(timed, names)},
        height=150 + 56 * max(len(names), 3),
        xaxis={"ticksuffix": "×"},
        yaxis={
            "tickvals": list(range(len(names))),
            "ticktext": list(map(plain, names)),
            "range": [len(names) - 0.5, -0.5],
            "ticklabelstandoff": 8,
            "showgrid": False,
        },
        shapes=[
            band | {"fillcolor": "#f0f2f6", "line": {"width": 0}, "layer": "below"},
            *charts.parity_line("x"),
        ],
        showlegend=True,
    )
    text = (
        f"The band is ±{percent(comparison.threshold)}, and whiskers are 95% intervals. A row is "
        "the same if its interval lies inside the band, slower or faster if even its 99.9% "
        "interval lies outside, and otherwise inconclusive, which more iterations may settle. If "
        "the baseline moved as well, suspect the machine."
    )
    return Section("What moved", text, [figure])


def _marks(timed: list[Change], names: list[str]) -> list[Trace]:
    heights: dict[str, float] = {}
    for lane, name in enumerate(names):
        keys = [change.row.key for change in timed if change.row.contender == name]
        heights |= {key: lane + 0.7 * ((at + 0.5) / len(keys) - 0.5) for at, key in enumerate(keys)}
    traces: list[Trace] = []
    for verdict, (colour, symbol) in MARKS.items():
        chosen = [change for change in timed if change.verdict == verdict]
        if ratios := [change.speedup for change in chosen if change.speedup]:
            traces.append(
                go.Scatter(
                    name=verdict,
                    x=[ratio.value for ratio in ratios],
                    y=[heights[change.row.key] for change in chosen],
                    error_x=charts.whiskers(*zip(*ratios, strict=True))
                    | {"color": colour, "width": 0},
                    mode="markers",
                    marker={"color": colour, "symbol": symbol, "size": 8},
                    hovertext=[plain(f"{_name(one.row)}: {one.speedup}") for one in chosen],
                    hoverinfo="text",
                )
            )
    return traces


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
    table = Table("differences", list(map(Column, ("What", "Earlier", "Later"))), rows)
    text = "The environment and the parameters, where they differ. Any of these may be the cause."
    return Section("What else differs", text, [table])


def _rows(comparison: Comparison) -> Section:
    rows: list[list[Value]] = []
    for change in _worst_first(comparison.changes):
        pair = change.before, change.after
        kernels = dict.fromkeys(row.impl for row in pair if row and row.impl)
        rows.append([
            change.verdict,
            change.row.contender,
            case_label(change.row.case),
            mode_label(change.row.mode),
            change.speedup,
            *(median(row.samples_us) if row and row.samples_us else None for row in pair),
            *(row.metrics.get("rel_error") if row else None for row in pair),
            change.row.reason or " → ".join(kernels) * (len(kernels) > 1),
        ])  # fmt: skip
    columns = [
        *map(Column, ("Verdict", "Contender", "Case", "Mode", "Speedup")),
        *(Column(f"{which} µs", ",.1f") for which in ("Earlier", "Later")),
        *(Column(f"{which} error", "percent") for which in ("Earlier", "Later")),
        Column("Reason, or change of kernel"),
    ]
    text = (
        "The worst first. Broken: it now fails, is wrong, or is skipped where it ran. Missing and "
        "new rows are in one run only, and untimed ones have no samples."
    )
    return Section("Every row", text, [Table("changes", columns, rows)])
