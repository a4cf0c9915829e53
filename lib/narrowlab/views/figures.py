"""General figures over a DataFrame. Each is None if it has nothing to show.

A figure has a menu if `menu` names a column to split by, or if it is given a list of values.
"""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from narrowlab.views import charts
from narrowlab.views.charts import Trace, plain
from narrowlab.views.columns import Spec, described
from narrowlab.views.palette import colour
from narrowlab.views.tables import BYTES, Column, percent

NAMES = {"autorange": "reversed", "type": "category", "ticklabelstandoff": 8, "showgrid": False}
TICKS = {
    "ratio": {"tickformat": "", "ticksuffix": "×"},
    "size": {"tickformat": "~s", "ticksuffix": "B"},
    "percent": {"tickformat": ".3~%", "ticksuffix": ""},
}
SHADES = [[0, "#fbf8d4"], [0.3, "#a5dcb4"], [0.55, "#3aa5c4"], [0.8, "#1d5fd6"], [1, "#14225f"]]
Values = Spec | list[Spec]


def bars(
    frame: pd.DataFrame,
    title: str,
    x: str,
    y: Spec,
    *,
    by: str = "contender",
    menu: str | None = None,
    line: float | None = None,
) -> go.Figure | None:
    """A group of bars for each `x`, with a colour for each of `by`, and a dotted `line`."""
    views: dict[str, list[Trace]] = {}
    for view, rows, name, column in _views(frame, y, menu):
        views[view] = [
            go.Bar(
                name=plain(str(key)),
                x=[plain(str(tick)).replace(" ", "<br>") for tick in group[x]],
                y=list(group[name]),
                error_y=_whiskers(group, name),
                marker_color=colour(str(key)),
                text=list(map(column.show, group[name])),
                textposition="none" if f"{name}_low" in rows or len(rows) > 20 else "outside",
                cliponaxis=False,
                hoverinfo="name+text",
            )
            for key, group in rows.groupby(by, sort=False)
        ]
    column = described(frame, y)[1]
    line = 1 if line is None and column.unit == "ratio" else line
    return charts.chart(
        title,
        views,
        xaxis={"type": "category", "showgrid": False, "tickfont": {"size": 10}},
        legend=charts.BELOW,
        yaxis=_axis(column),
        shapes=charts.parity_line("y", line) if line else [],
        showlegend=True,
    )


def ranking(
    frame: pd.DataFrame, title: str, value: Values, *, menu: str | None = None, errors: bool = False
) -> go.Figure | None:
    """A bar a row, named by its `label`, with its value and perhaps its error beside it."""
    views: dict[str, list[Trace]] = {}
    layouts, most = {}, 4
    for view, rows, name, column in _views(frame, value, menu):
        labels, most = list(map(plain, rows.label)), max(most, len(rows))
        hatched = ["/" * is_compiled for is_compiled in rows.compiled]
        white = ["white"] * len(rows)
        pattern = {"shape": hatched, "fillmode": "overlay", "fgcolor": white, "solidity": 0.2}
        drawn = go.Bar(
            y=labels,
            x=list(rows[name]),
            orientation="h",
            error_x=_whiskers(rows, name),
            marker={"color": list(map(colour, rows.contender)), "pattern": pattern},
            hoverinfo="x+y",
        )
        notes = [
            f"  <b>{column.show(one)}</b>"
            + (f"  {percent(error)} error" if errors and error > 0 else "")
            for one, error in zip(rows[name], rows.error, strict=True)
        ]
        # Notes stand in one column clear of the whiskers; a last, blank point makes room for them.
        edge = rows.get(f"{name}_high", rows[name]).max()
        beside = go.Scatter(
            y=[*labels, labels[0]],
            x=[edge] * len(rows) + [1.25 * edge],
            text=[*notes, ""],
            mode="text",
            textposition="middle right",
            hoverinfo="skip",
            cliponaxis=False,
        )
        views[view], layouts[view] = [drawn, beside], _x_layout(column)
    layout = {"xaxis": {"rangemode": "tozero", "showgrid": False}, "yaxis": NAMES, "bargap": 0.25}
    return charts.chart(title, views, 170 + 28 * most, layouts, showlegend=False, **layout)


def scatter(
    frame: pd.DataFrame,
    title: str,
    x: Values,
    y: Spec,
    *,
    menu: str | None = None,
    front: bool = False,
) -> go.Figure | None:
    """A named dot a contender, with `y` logarithmic. `front` joins those that none beats."""
    (height, scale), layouts = described(frame, y), {}
    views: dict[str, list[Trace]] = {}
    for view, rows, name, column in _views(frame[frame[height] > 0], x, menu):
        points = {key: (a, b) for key, a, b in rows[["contender", name, height]].values}
        sign, best = -1 if column.unit == "ratio" else 1, list[tuple[float, float]]()
        # To three digits, so that a few bytes do not put a format on the line.
        for a, b in sorted(points.values(), key=lambda at: (sign * float(f"{at[0]:.3g}"), at[1])):
            best += [(a, b)] * (not best or b < best[-1][1])
        xs, ys = zip(*best, strict=True)
        joined = go.Scatter(x=xs, y=ys, mode="lines", line_color="#c3c9d4", hoverinfo="skip")
        views[view] = [joined] * front + charts.labelled_points(points, "%{x}, %{y}")
        layouts[view] = _x_layout(column)
    return charts.chart(title, views, 480, layouts, yaxis=_axis(scale, True), showlegend=False)


def tails(figure: go.Figure, frame: pd.DataFrame, x: str, y: str, start: str) -> None:
    """Join each dot of a `scatter` to a ring at the height `start`, where it has one."""
    for name, across, *heights in frame[["contender", x, start, y]].dropna().values:
        figure.add_scatter(
            x=[across, across],
            y=heights,
            name=plain(name),
            line={"color": colour(name), "width": 1, "dash": "dot"},
            marker={"symbol": "circle-open", "size": [9, 0]},
            hovertemplate="%{x}, %{y}",
            opacity=0.6,
            zorder=-1,
        )


def lines(
    frame: pd.DataFrame,
    title: str,
    x: Spec,
    y: Spec,
    *,
    by: str = "contender",
    menu: str | None = None,
    log: bool = False,
) -> go.Figure | None:
    """A line for each of `by`."""
    across, column = described(frame, x)
    views = {
        view: [
            go.Scatter(
                name=plain(str(key)),
                x=list(group[across]),
                y=list(group[name]),
                error_y=_whiskers(group, name),
                hovertext=[plain(one) for one in group.get("contender", ())],
                mode="lines+markers",
                line_color=colour(str(key)),
            )
            for key, group in rows.groupby(by, sort=False)
        ]
        for view, rows, name, _ in _views(frame, y, menu)
    }
    yaxis = _axis(described(frame, y)[1], log)
    return charts.chart(title, views, 480, xaxis=_axis(column), yaxis=yaxis, showlegend=True)


def dots(frame: pd.DataFrame, title: str, value: Values, by: str = "contender") -> go.Figure | None:
    """A dot a row, spread over its contender's lane, with a colour for each of `by`."""
    views: dict[str, list[Trace]] = {}
    layouts, names = {}, list[str]()
    for view, rows, name, column in _views(frame.reset_index(drop=True), value, None):
        names = list(dict.fromkeys([*names, *rows.contender]))
        lanes = rows.groupby("contender")
        spread = (lanes.cumcount() + 0.5) / lanes[name].transform("size") - 0.5
        heights = rows.contender.map(names.index) + 0.6 * spread
        views[view], layouts[view] = [], _x_layout(column)
        for key, group in rows.groupby(by, sort=False):
            paint, about = colour(key), group.filter(["case", "mode"]).values
            marks = go.Scatter(x=list(group[name]), y=list(heights[group.index]), name=plain(key))
            marks.update(mode="markers", marker={"color": paint, "size": 8, "opacity": 0.8})
            marks.update(hovertext=[plain("; ".join(one)) for one in about], hoverinfo="x+text")
            if whiskers := _whiskers(group, name):
                marks.update(error_x=whiskers | {"color": paint, "width": 0})
            views[view].append(marks)
    ticks = {"tickvals": list(range(len(names))), "ticktext": list(map(plain, names))}
    yaxis, height = NAMES | ticks | {"type": "linear"}, 170 + 40 * max(len(names), 3)
    legend = {"showlegend": by != "contender", "legend": charts.BELOW}
    return charts.chart(title, views, height, layouts, yaxis=yaxis, **legend)


def heatmap(
    frame: pd.DataFrame, title: str, x: Spec, y: str, value: Spec, *, menu: str, hover: str
) -> go.Figure | None:
    """A tile a row, shaded by the logarithm of its `value`, on one scale for all the views."""
    (across, column), (name, shade) = described(frame, x), described(frame, value)
    if name not in frame or not len(frame := frame[frame[name] > 0]):
        return None
    low, high = math.log2(frame[name].min()), math.log2(frame[name].max())
    ticks = [low + (high - low) * step / 3 for step in range(4)]
    bar: Any = {"tickvals": ticks, "ticktext": [shade.show(2**tick) for tick in ticks]}
    bar |= {
        "title": {"text": plain(shade.title), "side": "right"},
        "thickness": 14,
        "outlinewidth": 0,
    }
    views = {
        view: [
            go.Heatmap(
                x=list(rows[across]),
                y=list(map(plain, rows[y])),
                z=[round(math.log2(one), 3) for one in rows[name]],
                text=[plain(f"{a}: {shade.show(b)}") for a, b in rows[[hover, name]].values],
                hovertemplate="%{text}<extra></extra>",
                hoverongaps=False,
                coloraxis="coloraxis",
                xgap=1,
                ygap=1,
            )
        ]
        for view, rows, _, _ in _views(frame, value, menu)
    }
    scale = {"colorscale": SHADES, "colorbar": bar, "cmin": low, "cmax": max(high, low + 1e-3)}
    kinds = max(6, frame[y].nunique())
    height, xaxis = 160 + (26 if kinds < 20 else 17) * kinds, _axis(column) | {"showgrid": False}
    return charts.chart(title, views, height, xaxis=xaxis, yaxis=NAMES, coloraxis=scale)


def _views(
    frame: pd.DataFrame, values: Values, menu: str | None
) -> Iterator[tuple[str, pd.DataFrame, str, Column]]:
    """Each choice of the menu, with its rows and the column that it shows."""
    for spec in values if isinstance(values, list) else [values]:
        name, column = described(frame, spec)
        if name in frame and len(rows := frame.dropna(subset=name)):
            column = column.fitted(rows[name])
            for view, group in rows.groupby(menu, sort=False) if menu else [(column.title, rows)]:
                yield str(view), group, name, column


def _whiskers(rows: pd.DataFrame, name: str) -> dict[str, Any] | None:
    if f"{name}_low" not in rows:
        return None
    return charts.whiskers(rows[name], rows[f"{name}_low"], rows[f"{name}_high"])


def _axis(column: Column, log: bool = False) -> dict[str, Any]:
    ticks = TICKS.get(
        "size" if column.unit in BYTES else column.unit, {"tickformat": "~g", "ticksuffix": ""}
    )
    scale = {"type": "log", "dtick": "D2"} if log else {}
    return {"title": {"text": plain(column.title)}, **ticks, **scale}


def _x_layout(column: Column) -> dict[str, Any]:
    """As a menu amends it."""
    axis = _axis(column)
    layout = {"xaxis.title.text": axis.pop("title")["text"]}
    layout["shapes"] = charts.parity_line("x") if column.unit == "ratio" else []
    return layout | {f"xaxis.{name}": value for name, value in axis.items()}
