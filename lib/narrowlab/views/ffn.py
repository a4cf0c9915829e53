"""The report of the FFN study."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import plotly.graph_objects as go

from narrowlab.results.qualification import AUTO, VARIANTS, Verdict, median_us, verdicts
from narrowlab.results.ratios import Ratio, geomean_speedup
from narrowlab.results.schema import CONTROL, Result, Row
from narrowlab.views import charts, common
from narrowlab.views.charts import Trace, plain
from narrowlab.views.labels import OPS, case_label, main_mode, mode_label, shape_label
from narrowlab.views.palette import colour
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent

QUESTION = "How fast can one to four tokens go?"


def _ratio(slower: Row | None, faster: Row | None) -> Ratio | None:
    return geomean_speedup([(slower, faster)]) if slower and faster else None


def _gb_s(row: Row) -> float:
    return (row.metrics["bytes_read"] or 0) / median_us(row) / 1e3


def finding(result: Result) -> str:
    judged, widths = verdicts(result, main_mode(result)), defaultdict(list)
    for one in judged:
        if one.auto and one.baseline:
            widths[one.case["bits"]].append((one.baseline, one.auto))
    if not widths:
        return f"Nothing of ours was measured beside {result.baseline}."
    phrases = []
    for bits, pairs in widths.items():
        error = percent(fmean(auto.metrics["rel_error"] or 0 for _, auto in pairs))
        gain = geomean_speedup(pairs).value
        phrases.append(f"W{bits} averages {gain:.2f}× {result.baseline} at {error} output error")
    accepted = sum(one.reason is None for one in judged)
    sentence = "; ".join(phrases) + f". Our kernel is accepted on {accepted} of {len(judged)} cases"
    if wins := [
        median_us(one.auto) < median_us(one.peer) for one in judged if one.auto and one.peer
    ]:
        sentence += f", and is fastest on {sum(wins)} of the {len(wins)} where peers ran"
    return sentence + "."


def sections(result: Result) -> dict[str, Section]:
    judged = verdicts(result, main_mode(result))
    return {
        "speedup": _speedup(result, judged),
        "qualification": _qualification(result, judged),
        "bandwidth": _bandwidth(result, judged),
        "host": _host(result),
        "errors": _errors(result, judged),
        "skipped": common.not_measured(result),
        "timings": common.timings(result),
    }


def _bars(
    result: Result,
    judged: list[Verdict],
    shown: Callable[[str], bool],
    value: Callable[[Verdict, Row], Ratio | None],
) -> dict[str, list[Trace]]:
    """A view for each op and width, with a bar for each case and contender."""
    views: dict[str, dict[str, dict[str, Ratio]]] = defaultdict(lambda: defaultdict(dict))
    rows = result.select(mode=main_mode(result) | {"compiled": False})
    for one in judged:
        view, tick = (
            f"W{one.case['bits']} {OPS[str(one.case['op'])]}",
            f"M={one.case['M']}<br>{shape_label(one.case)}",
        )
        for row in rows:
            if row.case == one.case and shown(row.contender) and (ratio := value(one, row)):
                views[view][row.contender][tick] = ratio
    return {
        view: [
            go.Bar(
                name=plain(name) + " (ours)" * (name == AUTO),
                x=list(bars),
                y=[ratio.value for ratio in bars.values()],
                error_y=charts.whiskers(list(bars.values())) | {"width": 0},
                marker_color=colour(name),
                hovertemplate="%{y:,.2f}",
            )
            for name, bars in sorted(by_name.items(), key=lambda item: (item[0] != AUTO, item[0]))
        ]
        for view, by_name in views.items()
    }


TICKS = {"type": "category", "tickfont": {"size": 10}, "showgrid": False}
LEGEND = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1.03, "yanchor": "bottom"}


def _speedup(result: Result, judged: list[Verdict]) -> Section:
    hidden = (*VARIANTS, CONTROL, result.baseline)
    figure = charts.chart(
        f"Speedup over the faster of eager and compiled {result.baseline}, higher is better",
        _bars(
            result,
            judged,
            lambda name: name not in hidden,
            lambda one, row: _ratio(one.baseline, row),
        ),
        xaxis=TICKS,
        yaxis={"ticksuffix": "×"},
        shapes=charts.parity_line("y"),
        legend=LEGEND,
        showlegend=True,
    )
    text = (
        "M tokens go through one layer, K→N, or a feed-forward block, K→H→N. Weights have 4 or 8 "
        "bits, and activations 16. auto is our kernel as users get it. "
        f"Times are for {mode_label(main_mode(result))}. "
    )
    if any("thorough" in (row.reason or "") for row in result.rows):
        text += "This run leaves out Humming on GeGLU and GELU, and the compiled baseline on "
        text += "blocks other than SwiGLU at M=1. "
    return Section("Speedup", text + common.noise(result), [figure])


def _qualification(result: Result, judged: list[Verdict]) -> Section:
    rows: list[list[Value]] = [
        [
            case_label(one.case),
            f"rejected: {one.reason}" if one.reason else "accepted",
            median_us(one.auto) if one.auto else None,
            _ratio(one.baseline, one.auto),
            one.variant.contender if one.variant else None,
            _ratio(one.variant, one.auto),
            one.peer.contender if one.peer else None,
            _ratio(one.peer, one.auto),
        ]
        for one in sorted(judged, key=lambda one: one.reason is None)
    ]
    columns = [
        *map(Column, ("Case", "Verdict")),
        Column("auto, µs", fixed(1)),
        *map(
            Column,
            (
                f"vs best {result.baseline}",
                "Best variant",
                "vs that variant",
                "Best peer",
                "vs that peer",
            ),
        ),
    ]
    text = (
        "auto is accepted where it is within 5% of our best variant, and at least 2% faster than "
        "the better baseline. Where it is rejected, it still gives the right answer."
    )
    return Section("Qualification", text, [Table("qualification", columns, rows)])


def _bandwidth(result: Result, judged: list[Verdict]) -> Section:
    ceiling = result.environment.get("ceilings", {}).get("copy_gb_s", 1)
    figure = charts.chart(
        "Stored bytes read a second, higher is better",
        _bars(
            result,
            judged,
            lambda name: name not in (CONTROL, AUTO),
            lambda _, row: Ratio(*[_gb_s(row)] * 3),
        ),
        xaxis=TICKS,
        yaxis={"title": {"text": "GB/s"}},
        shapes=charts.parity_line("y", ceiling),
        legend=LEGEND,
        showlegend=True,
    )
    text = (
        "With so few tokens the time goes into reading weights. The dotted line is this device's "
        "copy speed. Our variants are mma (tensor cores), simt (a warp an output), and decoded "
        "(the whole weight decoded for cuBLAS, which suits many tokens)."
    )
    return Section("Bandwidth", text, [figure])


def _host(result: Result) -> Section:
    mode = main_mode(result)
    judged = verdicts(result, mode | {"clock": "wall"}) if mode.get("clock") == "device" else []
    rows: list[list[Value]] = [
        [
            case_label(one.case),
            median_us(one.baseline),
            median_us(one.auto),
            _ratio(one.baseline, one.auto),
        ]
        for one in judged
        if one.auto and one.baseline and one.case["M"] == 1
    ]
    columns = [
        Column("Case"),
        *(Column(f"{name}, µs", fixed(1)) for name in (result.baseline, AUTO)),
    ]
    text = "Calls from Python with no CUDA graph. On small layers this is the host's cost alone."
    return Section("Eager calls", text, [Table("eager", [*columns, Column("Speedup")], rows)])


def _errors(result: Result, judged: list[Verdict]) -> Section:
    scientific = "{:.1e}".format
    columns = {
        "cosine": Column("Cosine", fixed(6)),
        "max_abs_error": Column("Max", scientific),
        "p99_abs_error": Column("p99", scientific),
        "mean_abs_error": Column("Mean", scientific),
        "rel_error": Column("Against the original weights", percent),
    }
    rows: list[list[Value]] = [
        [case_label(row.case), row.contender, *map(row.metrics.get, columns)]
        for one in judged
        for row in (one.auto, one.peer)
        if row
    ]
    text = (
        "The cosine and the absolute errors judge the kernel: they compare with fp32 arithmetic on "
        "the contender's own decoded weights. The last column judges the format."
    )
    table = Table("errors", [Column("Case"), Column("Contender"), *columns.values()], rows)
    return Section("Errors", text, [table])
