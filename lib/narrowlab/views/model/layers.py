"""Layer by layer: what each recipe chose, what each format costs there, and how long it takes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go

from narrowlab.results import layerwise
from narrowlab.results.layerwise import ASSIGNMENT, SENSITIVITY, Effect, Traffic
from narrowlab.results.schema import Result, Row
from narrowlab.views import charts
from narrowlab.views.charts import plain
from narrowlab.views.model.whole import figures, loss_of
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent

SHADES = [[0, "#dde8fa"], [0.5, "#5aa2f2"], [1, "#14337f"]]
WIDTHS = (1, 2, 3, 4, 5, 6, 8, 16, 32)


def _traffic(result: Result) -> dict[str, Traffic]:
    rows = result.select(result.baseline, mode=SENSITIVITY)
    return {layer: Traffic(*values) for row in rows for layer, values in row.series.items()}


def _effects(result: Result) -> dict[str, dict[str, Effect]]:
    """By format, and then by layer."""
    return {
        row.contender: {layer: Effect(*values) for layer, values in row.series.items()}
        for row in result.select(mode=SENSITIVITY)
        if row.contender != result.baseline
    }


def _shape(layer: Traffic) -> str:
    return f"{layer.m:.0f}×{layer.k:.0f}→{layer.n:.0f}"


def _bits(size: float, layer: Traffic) -> float:
    return 8 * size / (layer.k * layer.n)


def _choices(result: Result, row: Row) -> dict[str, str]:
    formats = result.parameters["formats"]
    chosen = {layer: formats[int(index)] for layer, (index,) in row.series.items()}
    return {layer: chosen.get(layer, result.baseline) for layer in _traffic(result)}


def recipes(result: Result) -> Section:
    traffic, effects = _traffic(result), _effects(result)
    choices = {row.contender: _choices(result, row) for row in result.select(mode=ASSIGNMENT)}

    def bits(layer: str, format: str) -> float:
        return _bits((effects.get(format, {}).get(layer) or traffic[layer]).bytes, traffic[layer])

    maps = {
        name: {layer: (math.log2(bits(layer, format)), format) for layer, format in chosen.items()}
        for name, chosen in choices.items()
    }
    files: list[list[Value]] = [
        [
            name,
            layerwise.recipe_file(name),
            ", ".join(f"{count} {one}" for one, count in Counter(chosen.values()).most_common()),
        ]
        for name, chosen in choices.items()
    ]
    by_layer: list[list[Value]] = [
        [layer, _shape(traffic[layer]), *(chosen[layer] for chosen in choices.values())]
        for layer in (traffic if choices else ())
    ]
    text = (
        "Each recipe has the least total damage that fits its budget. Its file lies beside this "
        "report, and nl.quantize(model, path) applies it."
    )
    columns = list(map(Column, ("Layer", "M×K→N", *choices)))
    bar = _colour_bar("bits", {math.log2(width): str(width) for width in WIDTHS})
    return Section(
        "The recipes",
        text,
        [
            Table("recipes", list(map(Column, ("Recipe", "File", "Layers"))), files),
            _map("Bits a weight in each layer", maps, bar),
            Table("assignment", columns, by_layer, folded="The format of every layer"),
        ],
    )


def sensitivity(result: Result) -> Section:
    traffic, effects = _traffic(result), _effects(result)
    maps = {
        name: {
            layer: (math.log10(one.damage), f"{one.damage:.3g}; error {percent(one.rel_error)}")
            for layer, one in layers.items()
            if one.damage > 0
        }
        for name, layers in effects.items()
    }
    times = {
        (row.contender, row.mode["pass"], row.metrics["rows"]): row.metrics["median_us"]
        for row in reversed(_timed(result))
    }
    rows: list[list[Value]] = [
        [
            layer,
            name,
            _shape(dense),
            _bits(one.bytes, dense),
            one.rel_error,
            one.damage,
            times.get((name, layerwise.layer_pass(dense.k, dense.n), dense.m)),
        ]
        for layer, dense in traffic.items()
        for name, layers in effects.items()
        if (one := layers.get(layer))
    ]
    columns = [
        *map(Column, ("Layer", "Format", "M×K→N")),
        Column("Bits a weight", fixed(2)),
        Column("Output error", percent),
        Column("Damage", figures),
        Column("µs at this shape", fixed(1)),
    ]
    notes = [flag for row in result.select(result.baseline, mode=SENSITIVITY) for flag in row.flags]
    text = (
        "Damage is what converting one layer alone does to the model's output, as "
        f"{loss_of(result).damage}, estimated from gradients on the layer's real inputs. Layers "
        f"with the same error of their own can differ widely in it. {' '.join(notes)}"
    )
    bar = _colour_bar("damage", {power: f"1e{power}" for power in range(-20, 3)})
    table = Table("sensitivity", columns, rows, folded="Every layer in every format")
    return Section("Where it hurts", text, [_map("Damage of each layer", maps, bar), table])


def _timed(result: Result) -> list[Row]:
    return [row for row in result.select() if "rows" in row.metrics and row.samples_us]


def time(result: Result) -> Section:
    timed = _timed(result)
    names = list(dict.fromkeys(row.contender for row in timed))
    medians: dict[tuple[str, str], dict[str, float | None]] = {}
    for row in timed:
        shape = str(row.mode["pass"]).replace("layer ", f"{row.metrics['rows']}×")
        medians.setdefault((shape, str(row.mode["cache"])), {})[row.contender] = row.metrics[
            "median_us"
        ]
    rows: list[list[Value]] = [[*key, *map(times.get, names)] for key, times in medians.items()]
    columns = [Column("M×K→N"), Column("Cache"), *(Column(name, fixed(1)) for name in names)]
    text = (
        "Median µs of one linear layer of each shape, the one with the most rows, on the input "
        "that the model gave it. Quantizing that input counts."
    )
    return Section("Time of a layer", text, [Table("layer-times", columns, rows)])


def _colour_bar(title: str, ticks: dict[float, str]) -> dict[str, Any]:
    return {"title": {"text": title}, "tickvals": list(ticks), "ticktext": list(ticks.values())}


def _places(layers: Iterable[str]) -> dict[str, tuple[str, str]]:
    """A row for each kind of layer, and a column for each block: the first number in a name."""
    places = {}
    for layer in layers:
        number = re.search(r"(?<![^.])\d+(?![^.])", layer)
        kind = f"{layer[: number.start()]}*{layer[number.end() :]}" if number else layer
        places[layer] = (kind or "the layer", number[0] if number else "0")
    return places


def _map(
    title: str, views: dict[str, dict[str, tuple[float, str]]], bar: dict[str, Any]
) -> go.Figure | None:
    """Each view gives a shade and a caption for each layer."""
    places = _places(layer for view in views.values() for layer in view)
    kinds = list(dict.fromkeys(kind for kind, _ in places.values()))
    traces = {
        plain(name): [
            go.Heatmap(
                x=[int(places[layer][1]) for layer in view],
                y=[kinds.index(places[layer][0]) for layer in view],
                z=[round(shade, 2) for shade, _ in view.values()],
                text=[plain(f"{layer}: {caption}") for layer, (_, caption) in view.items()],
                hovertemplate="%{text}<extra></extra>",
                hoverongaps=False,
                colorscale=SHADES,
                colorbar=bar
                | {"thickness": 14, "outlinewidth": 0, "lenmode": "pixels", "len": 170},
                xgap=2,
                ygap=2,
            )
        ]
        for name, view in views.items()
        if view
    }
    step = 1 + max((int(block) for _, block in places.values()), default=0) // 32
    labels = {"tickvals": list(range(len(kinds))), "ticktext": list(map(plain, kinds))}
    return charts.chart(
        title,
        traces,
        height=160 + (26 if len(kinds) < 20 else 17) * max(len(kinds), 6),
        xaxis={"title": {"text": "Block (the * in a name)"}, "showgrid": False, "dtick": step},
        yaxis=labels | {"autorange": "reversed", "showgrid": False, "ticklabelstandoff": 8},
    )
