"""Time and memory, for a step and for an image."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import plotly.graph_objects as go

from narrowlab.results.qualification import median_us
from narrowlab.results.ratios import Ratio, geomean_speedup
from narrowlab.results.schema import Result, Row
from narrowlab.views import charts, common
from narrowlab.views.charts import Trace, plain
from narrowlab.views.images.names import is_format, label, rows_of, shade
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent, size

RIVALS = ("fp8", "fp8_row")
LEAST_ROUNDS = 3  # with fewer, an interval says nothing about the noise
MEMORY = {"peak_bytes": "Peak in a step", "resident_bytes": "Denoiser's weights"}
MEMORY |= {"image_peak_bytes": "Peak in an image"}


def _peer(result: Result, name: str, row: Row, is_compiled: bool | None = None) -> Row | None:
    """The row of `name` in the same pass; by default its fastest."""
    mode = {"pass": row.mode["pass"]} | ({} if is_compiled is None else {"compiled": is_compiled})
    return min(result.select(name, mode=mode), key=median_us, default=None)


def _over(theirs: Row | None, row: Row | None) -> Ratio | None:
    return geomean_speedup([(theirs, row)]) if theirs and row and theirs is not row else None


def _milliseconds(value: float) -> str:
    return f"{value:,.1f} ms" if value < 1000 else f"{value / 1000:,.2f} s"


def finding(result: Result) -> str:
    rows = [row for row in rows_of(result, "step") if is_format(result, row)]
    best = min(rows, key=median_us, default=None)
    if not best or not (gain := _over(_peer(result, result.baseline, best, False), best)):
        return f"No format was timed beside {result.baseline}."
    if gain.low <= 1 or len(best.samples_us) < LEAST_ROUNDS:
        return f"No format is clearly faster than {result.baseline} here."
    sentence = f"{label(best)} is fastest: {_milliseconds(median_us(best) / 1e3)} a step, "
    sentence += f"{gain.value:.2f}× eager {result.baseline}"
    rival = min((row for row in rows if row.contender in RIVALS), key=median_us, default=None)
    if rival and (lead := _over(rival, best)):
        sentence += (
            f" and {lead.value:.2f}× {'compiled ' * bool(rival.mode['compiled'])}{rival.contender}"
        )
    return sentence + "."


def times(result: Result) -> Section:
    steps, images = rows_of(result, "step"), rows_of(result, "image")
    image_of, base = {label(row): row for row in images}, result.baseline
    cells: list[list[Value]] = []
    for step in steps:
        image = image_of.get(label(step))
        cells.append([
            label(step) + " (emulated)" * step.emulated,
            median_us(step) / 1e3,
            _over(_peer(result, base, step, False), step),
            _over(_peer(result, base, step, True), step),
            *(_over(_peer(result, rival, step), step) for rival in RIVALS),
            median_us(image) / 1e3 if image else None,
            _over(_peer(result, base, image, False), image) if image else None,
            step.metrics.get("rel_error") or None,
        ])  # fmt: skip
    columns = [
        Column("Contender"),
        Column("Step, ms", fixed(1)),
        *(Column(f"vs {name}") for name in (f"eager {base}", f"compiled {base}", *RIVALS)),
        Column("Image, ms", fixed(0)),
        Column(f"Image vs eager {base}"),
        Column("Step error", percent),
    ]
    text = (
        "An image is one call of the pipeline, decoding included, and a step is the median call of "
        "the denoiser within it. Both are by the wall clock, with no CUDA graph. Step error is the "
        f"distance of the first step's output from eager {base}'s. "
    )
    if any(step.contender in RIVALS for step in steps):
        text += "Ratios to torchao's FP8 are to the faster of its eager and compiled rows. "
    views = {
        title: _bars(result, rows, [median_us(row) / 1e3 for row in rows], _milliseconds)
        for title, rows in (("A step", steps), ("An image", images))
    }
    figure = _chart("Time, lower is better", views, len(steps), {"ticksuffix": " ms"})
    return Section("Speed", text + common.noise(result), [figure, Table("speed", columns, cells)])


def memory(result: Result) -> Section:
    rows = rows_of(result, "step")
    views = {
        title: _bars(result, rows, [row.metrics[name] or 0 for row in rows], size)
        for name, title in MEMORY.items()
    }
    figure = _chart(
        "Memory, lower is better", views, len(rows), {"tickformat": "~s", "ticksuffix": "B"}
    )
    cells: list[list[Value]] = [
        [label(row), *(row.metrics[name] for name in (*MEMORY, "converted_share"))] for row in rows
    ]
    columns = [Column("Contender"), *(Column(title, size) for title in MEMORY.values())]
    text = (
        "A step's peak counts the denoiser and its temporaries. An image's adds the pipeline's "
        "other models, and theirs. "
    ) + (
        "On this device peaks are sampled, so each is a lower bound."
        if any("lower bound" in flag for row in rows for flag in row.flags)
        else "Peaks are exact, from the allocator."
    )
    table = Table("memory", [*columns, Column("Weights converted", percent)], cells)
    return Section("Memory", text, [figure, table])


def fusion(result: Result) -> Section:
    cells: list[list[Value]] = []
    for row in rows_of(result, "step"):
        if moved := row.series.get("block_fusion_error"):
            own = row.series["block_format_error"]
            within = f"{sum(a <= b for a, b in zip(moved, own, strict=True))} of {len(own)}"
            rest: list[Value] = [fmean(own), within] if any(own) else [None, None]
            cells.append([row.contender, fmean(moved), *rest])
    columns = [
        Column("Contender"),
        Column("Fused against unfused", percent),
        Column(f"Unfused against {result.baseline}", percent),
        Column("Blocks where fusing changes less than the format"),
    ]
    text = (
        "Each block is given the dense model's own input to it; these are means over the blocks. "
        "A fused block rounds less often, which also moves some quantized values by one code."
    )
    return Section("What fusing changes", text, [Table("fusion", columns, cells)])


def _bars(
    result: Result, rows: list[Row], values: list[float], show: Callable[[float], str]
) -> list[Trace]:
    return [
        go.Bar(
            y=[plain(label(row))],
            x=[value],
            orientation="h",
            marker_color=shade(result, row),
            text=[show(value)],
            textposition="outside",
            cliponaxis=False,
            hoverinfo="y+text",
        )
        for row, value in zip(rows, values, strict=True)
    ]


def _chart(
    title: str, views: dict[str, list[Trace]], bars: int, xaxis: dict[str, str]
) -> go.Figure | None:
    yaxis = {"autorange": "reversed", "type": "category", "ticklabelstandoff": 8, "showgrid": False}
    layout: dict[str, Any] = {"barmode": "overlay", "showlegend": False, "margin_r": 70}
    return charts.chart(title, views, 150 + 26 * max(bars, 4), xaxis=xaxis, yaxis=yaxis, **layout)
