"""The report of the codebook study."""

import re
from statistics import fmean

import plotly.graph_objects as go

from narrowlab.results.qualification import median_us
from narrowlab.results.ratios import Ratio, geomean_speedup
from narrowlab.results.schema import BASELINES, CONTROL, Labels, Result, Row
from narrowlab.results.wording import count
from narrowlab.views import charts, common
from narrowlab.views.charts import Trace
from narrowlab.views.labels import main_mode, mode_label
from narrowlab.views.palette import colour
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent

QUESTION = "Is packed faster than unpacked?"
PACKED, DECODING = "packed", "decode_each_call"
WEIGHTS: Labels = {"pass": "quantize"}  # the mode of the rows that judge formats, not kernels
CASE_COLUMNS = [Column("Bits"), Column("Rows")]
FAMILIES = {  # each with the names of its formats, its marker, and the format that lends its colour
    "Codebook": (r"codebook\d", "circle", "codebook4"),
    "Codebook, a4": (r"codebook\da4", "circle-open", "codebook4a4"),
    "ConvRot integers": (r"convrot(8|int\d)", "square", "convrot8"),
    "Ternary": ("convrotbitnet", "diamond", "convrotbitnet"),
    "NVFP4": ("convrot4|w4a4|w4a16", "triangle-up", "fp8_row"),
    "FP8": ("w8a8fp8", "triangle-down", "float8"),
    "Other integers": (".*", "diamond-open", "convrotint4"),
}


def _eager(result: Result, contender: str | None = None, **amend: str) -> list[Row]:
    rows = result.select(contender, mode={**main_mode(result), "compiled": False, **amend})
    return [row for row in rows if row.samples_us and row.contender != CONTROL]


def _dense(result: Result, row: Row) -> Row | None:
    """The fastest product with a weight that was decoded beforehand."""
    rivals = result.select(case=row.case, mode=row.mode)
    dense = [rival for rival in rivals if rival.contender in BASELINES.values()]
    return min(dense, key=median_us, default=None)


def _gain(result: Result, row: Row) -> Ratio | None:
    dense = _dense(result, row)
    return geomean_speedup([(dense, row)]) if dense and dense is not row else None


def _rival(result: Result) -> str:
    names = [name for name in result.contenders if name in BASELINES.values()]
    return f"{' or '.join(names)}, whichever is faster" if len(names) > 1 else result.baseline


def _share(row: Row) -> float:
    parts = (row.metrics[f"{name}_bytes"] or 0 for name in ("indices", "norms", "centroids"))
    return sum(parts) / (row.metrics["dense_bytes"] or 1)


def finding(result: Result) -> str:
    gains = [(row, gain) for row in _eager(result, PACKED) if (gain := _gain(result, row))]
    if not gains:
        return f"The packed op was not measured beside {result.baseline}."
    typical = min((row for row, _ in gains), key=lambda row: abs(int(row.case["bits"]) - 4))
    phrases = [
        f"{gain.value:.2f}× at {count(int(row.case['rows']), 'row')}"
        for row, gain in gains
        if row.case["bits"] == typical.case["bits"]
    ]
    return (
        f"At {count(int(typical.case['bits']), 'bit')} the packed weight takes "
        f"{percent(_share(typical))} of the memory. Its speed against the dense one is "
        f"{', '.join(phrases)}."
    )


def sections(result: Result) -> dict[str, Section]:
    return {
        "speedup": _speedup(result),
        "rates": _rates(result),
        "times": _times(result),
        "memory": _memory(result),
        "errors": _errors(result),
        "skipped": common.not_measured(result),
        "timings": common.timings(result),
    }


def _bars(result: Result, rows: list[Row]) -> list[Trace]:
    by_width: dict[int, dict[str, Ratio]] = {}
    for row in rows:
        if gain := _gain(result, row):
            tick = count(int(row.case["rows"]), "row")
            by_width.setdefault(int(row.case["bits"]), {})[tick] = gain
    return [
        go.Bar(
            name=count(bits, "bit"),
            x=list(bars),
            y=[gain.value for gain in bars.values()],
            error_y=charts.whiskers(list(bars.values())),
            marker_color=colour(f"codebook{bits}"),
            hovertemplate="%{y:.2f}×",
        )
        for bits, bars in by_width.items()
    ]


def _speedup(result: Result) -> Section:
    mode = main_mode(result)
    views = {
        "The packed op": _eager(result, PACKED),
        "Decoding on every call": _eager(result, DECODING),
    }
    if mode.get("clock") == "device":
        views["The packed op, called from Python"] = _eager(result, PACKED, clock="wall")
    figure = charts.chart(
        f"Speedup over the decoded weight in {_rival(result)}; higher is better",
        {label: _bars(result, rows) for label, rows in views.items()},
        xaxis={"type": "category", "showgrid": False},
        yaxis={"ticksuffix": "×"},
        shapes=charts.parity_line("y"),
        showlegend=True,
    )
    text = (
        "The dense product multiplies by the same weight, decoded beforehand. With few rows the "
        "time goes into reading weights, so fewer bits win. With many it goes into arithmetic, "
        f"and the best that packing can do is to cost little. Times are for {mode_label(mode)}. "
    )
    return Section("Speedup", text + common.noise(result), [figure])


def _rates(result: Result) -> Section:
    points = {
        row.contender: (row.metrics["bits_per_weight"] or 0, row.metrics["weight_error"] or 0)
        for row in result.select(mode=WEIGHTS)
    }
    families: dict[str, dict[str, tuple[float, float]]] = {family: {} for family in FAMILIES}
    for name, point in sorted(points.items(), key=lambda item: item[1]):
        families[_family(name)][name] = point
    traces = [_curve(family, members) for family, members in families.items() if members]
    widths = [0.8, max((bits for bits, _ in points.values()), default=0) + 0.2]
    bound = go.Scatter(
        name="Bound, 2<sup>−bits</sup>",
        x=widths,
        y=[2**-bits for bits in widths],
        mode="lines",
        line={"color": charts.INK, "width": 1, "dash": "dot"},
        hoverinfo="skip",
    )
    figure = charts.chart(
        "Weight error against stored bits, lower is better",
        {"": [*traces, bound] if traces else []},
        height=500,
        xaxis={"title": {"text": "Bits a weight, with scales and tables"}, "dtick": 1},
        yaxis=charts.log_percent_axis("Relative error of the decoded weight"),
    )
    rows: list[list[Value]] = [
        [name, bits, error, error * 2**bits]
        for name, (bits, error) in sorted(points.items(), key=lambda item: item[1])
    ]
    columns = [
        Column("Format"),
        Column("Bits a weight", fixed(2)),
        Column("Weight error", percent),
        Column("Times the bound", fixed(2)),
    ]
    text = (
        "One Gaussian weight in each of our formats. No quantizer of any kind can go below the "
        "dotted line, the rate-distortion bound; one that rounds each value alone stays well above "
        "it. The a4 formats also quantize activations, which this error leaves out."
    )
    table = Table("rates", columns, rows, folded="The numbers")
    return Section("Error against bits", text, [figure, table])


def _family(name: str) -> str:
    return next(title for title, (names, _, _) in FAMILIES.items() if re.fullmatch(names, name))


def _curve(family: str, members: dict[str, tuple[float, float]]) -> Trace:
    _, symbol, like = FAMILIES[family]
    return go.Scatter(
        name=family,
        x=[bits for bits, _ in members.values()],
        y=[error for _, error in members.values()],
        text=list(map(charts.plain, members)),
        mode="lines+markers" if len(members) > 4 else "markers",
        line={"color": colour(like), "width": 1.5},
        marker={"symbol": symbol, "size": 13 if "open" in symbol else 8, "color": colour(like)},
        hovertemplate="%{text}: %{y:.2%} at %{x:.2f} bits<extra></extra>",
    )


def _times(result: Result) -> Section:
    rows: list[list[Value]] = [
        [
            row.case["bits"],
            row.case["rows"],
            row.contender,
            _gain(result, row),
            median_us(row),
            fmean(row.samples_us),
            row.metrics.get("p95_us"),
            (row.metrics["first_call_us"] or 0) / 1e3,
            (row.impl or "").partition("=")[2] or row.impl,
            row.metrics.get("threads"),
        ]
        for row in _eager(result)
    ]
    columns = [
        *CASE_COLUMNS,
        *map(Column, ("Contender", "vs dense")),
        *(Column(f"{name} µs", fixed(1)) for name in ("Median", "Mean", "p95")),
        Column("First call ms", fixed(2)),
        *map(Column, ("Kernel", "Threads")),
    ]
    text = (
        "Each sample is the mean of a short burst of calls. A first call includes compiling or "
        "loading its kernel, unless an earlier case has done so. On a CPU, our kernel is named "
        "after its instruction set."
    )
    return Section("Times", text, [Table("times", columns, rows)])


def _memory(result: Result) -> Section:
    parts = ("indices", "norms", "centroids", "dense")
    by_width = {row.case["bits"]: row for row in result.select(PACKED)}
    rows: list[list[Value]] = [
        [bits, *(row.metrics[f"{part}_bytes"] for part in parts), _share(row)]
        for bits, row in by_width.items()
    ]
    columns = [Column(part.capitalize(), fixed(0)) for part in parts]
    table = Table("memory", [Column("Bits"), *columns, Column("Share of dense", percent)], rows)
    text = f"In bytes, against the weight in {result.baseline}. No decoded weight outlives a call."
    return Section("Memory", text, [table])


def _errors(result: Result) -> Section:
    titles = {"max_abs_error": "Max absolute", "rmse": "RMSE", "rel_rmse": "Relative RMSE"}
    rows: list[list[Value]] = [
        [
            row.case["bits"],
            row.case["rows"],
            *map(row.metrics.get, titles),
            result.metric("rel_rmse", result.baseline, row.case),
        ]
        for row in _eager(result, PACKED)
    ]
    names = [*titles.values(), f"Relative RMSE of {result.baseline}"]
    columns = [*CASE_COLUMNS, *(Column(name, "{:.1e}".format) for name in names)]
    text = (
        "These judge the packed op and not the format: they compare it with fp32 arithmetic on the "
        "decoded weight. The last column shows what the dense product loses to the same rounding."
    )
    return Section("Kernel errors", text, [Table("errors", columns, rows)])
