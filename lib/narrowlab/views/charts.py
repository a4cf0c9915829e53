"""The look that all charts share, and the pieces that they are built from."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import plotly.graph_objects as go

from narrowlab.views.palette import colour

# plotly.js would otherwise offer to upload the chart to its maker's cloud.
CONFIG = {"showSendToCloud": False, "displaylogo": False, "responsive": True}
INK, GRID = "#1c2330", "#e6e9ef"
FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif"
BELOW = {"orientation": "h", "x": 0, "yref": "container", "y": 0, "yanchor": "bottom"}  # a legend
DOTTED = {"color": INK, "width": 1, "dash": "dot"}

Trace: TypeAlias = go.Bar | go.Scatter | go.Heatmap


def plain(text: str) -> str:
    """plotly reads tags and `%{...}` in labels; this keeps a name a name."""
    return html.escape(text, quote=False).replace("%{", "&#37;{")


def chart(
    title: str,
    views: Mapping[str, Sequence[Trace]],
    height: int = 440,
    layouts: Mapping[str, dict[str, Any]] | None = None,
    **layout: Any,
) -> go.Figure | None:
    """A menu switches among `views`, which may each amend the layout. None if all are empty."""
    views = {label: traces for label, traces in views.items() if traces}
    if not views:
        return None
    owners = [label for label, traces in views.items() for _ in traces]
    figure = go.Figure([trace for traces in views.values() for trace in traces])
    for trace, owner in zip(figure.data, owners, strict=True):
        trace.visible = owner == owners[0]
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "title": {"standoff": 10}}
    figure.update_layout(
        template="none",
        title={"text": plain(title), "x": 0, "xref": "container", "y": 1, "yanchor": "top"},
        title_pad={"t": 12, "l": 4},
        title_font_size=15,
        font={"family": FONT, "size": 13, "color": INK},
        height=height,
        margin={"l": 60, "r": 30, "t": 84 if len(views) > 1 else 50, "b": 50},
        xaxis=axis,
        yaxis=axis,
        paper_bgcolor="white",
        plot_bgcolor="white",
    )
    figure.update_layout(**layout)
    layouts = layouts or {}
    figure.update_layout(layouts.get(owners[0], {}))
    if len(views) > 1:
        buttons = []
        for label in views:
            shown = {"visible": [owner == label for owner in owners]}
            amended = [shown, _unzoomed(figure) | layouts.get(label, {})]
            buttons.append({"label": plain(label), "method": "update", "args": amended})
        place = {"x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 10}}
        figure.update_layout(updatemenus=[{"buttons": buttons, "bgcolor": "white", **place}])
    return figure


def _unzoomed(figure: go.Figure) -> dict[str, Any]:
    """Or a range that suited one view would stay for the next."""
    axes = {name: figure.layout[name] for name in ("xaxis", "yaxis")}
    return {
        f"{name}.{'range' if axis.range else 'autorange'}": axis.range or axis.autorange or True
        for name, axis in axes.items()
    }


def parity_line(axis: str, at: float = 1) -> list[dict[str, Any]]:
    """A dotted line where the value on `axis` is `at`."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return [{"type": "line", "line": DOTTED, **ends}]


def whiskers(values: Any, lows: Any, highs: Any) -> dict[str, Any]:
    above, below = np.subtract(highs, values).tolist(), np.subtract(values, lows).tolist()
    return {"array": above, "arrayminus": below, "color": INK, "thickness": 1, "width": 2}


def labelled_points(points: Mapping[str, tuple[float, float]], hover: str) -> list[Trace]:
    """One named dot a format, for a chart whose y axis is logarithmic."""
    sides = _label_sides(points)
    return [
        go.Scatter(
            x=[x],
            y=[y],
            name=plain(name),
            text=[plain(name)],
            mode="markers+text",
            textposition=sides[name],
            textfont={"color": colour(name)},
            marker={"color": colour(name), "size": 12, "line": {"color": "white", "width": 1}},
            hovertemplate=hover,
            cliponaxis=False,
        )
        for name, (x, y) in points.items()
    ]


def _label_sides(points: Mapping[str, tuple[float, float]]) -> dict[str, str]:
    """Put each label on the side where it covers the fewest dots and earlier labels."""
    if not points:
        return {}
    places = np.array([(x, math.log(max(y, 1e-9))) for x, y in points.values()])
    places = (places - places.min(0)) / (np.ptp(places, axis=0) + 1e-9) * (850, 300)  # in pixels
    boxes = [(x, y, 6.0, 6.0) for x, y in places]  # centre, half width and half height
    sides = {}
    for name, (x, y) in zip(points, places, strict=True):
        half = 3.8 * len(name)
        options = {
            "top center": (x, y + 15, half, 7.0),
            "bottom center": (x, y - 15, half, 7.0),
            "middle right": (x + half + 8, y, half, 7.0),
            "middle left": (x - half - 8, y, half, 7.0),
        }
        overlaps = {
            side: sum(abs(u - a) < w + c and abs(v - b) < h + d for a, b, c, d in boxes)
            for side, (u, v, w, h) in options.items()
        }
        sides[name] = min(overlaps, key=overlaps.__getitem__)
        boxes.append(options[sides[name]])
    return sides
