"""The report of the producer study."""

from collections import defaultdict
from typing import NamedTuple

import plotly.graph_objects as go

from narrowlab.results.qualification import median_us
from narrowlab.results.ratios import Ratio, geomean_speedup
from narrowlab.results.schema import Labels, Result, Row
from narrowlab.views import charts, common
from narrowlab.views.labels import PRODUCERS, case_label, distinct, main_mode, mode_label
from narrowlab.views.palette import colour
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent

QUESTION = "What does fusing the producer save?"

FUSED, RAW, CHAIN, CAST = "fused", "raw launch", "chain", "cast"
BARS = {
    "fused": ("fused (ours)", colour("auto")),
    "compiled": ("compiled chain", colour("fp8_row")),
    "eager": ("eager chain", colour("float8")),
    "cast": ("plain cast", colour("bf16")),
}


class Race(NamedTuple):
    """One case in one mode."""

    case: Labels
    fused: Row
    eager: Row | None
    compiled: Row | None
    cast: Row | None
    raw: Row | None

    @property
    def has_layers(self) -> bool:
        return self.case["producer"] in ("adaln_gemm", "adaln_qkv")

    def gain(self, over: Row | None) -> Ratio | None:
        return geomean_speedup([(over, self.fused)]) if over else None


def _races(result: Result, **amend: str) -> list[Race]:
    def find(case: Labels, name: str, compiled: bool = False) -> Row | None:
        mode = main_mode(result) | amend | {"compiled": compiled}
        return next(iter(result.select(name, case, mode)), None)

    return [
        Race(
            case,
            fused,
            find(case, CHAIN),
            find(case, CHAIN, True),
            find(case, CAST),
            find(case, RAW),
        )
        for case in distinct(row.case for row in result.rows)
        if (fused := find(case, FUSED))
    ]


def _gb_s(row: Row) -> float:
    return (row.metrics["bytes_moved"] or 0) / median_us(row) / 1e3


def finding(result: Result) -> str:
    races = _races(result)
    races = [one for one in races if not one.has_layers] or races
    kind = "compiled" if any(one.compiled for one in races) else "eager"
    pairs = [(chain, one.fused) for one in races if (chain := getattr(one, kind))]
    if not pairs:
        return "No fused producer was measured beside its chain."
    wins = sum(median_us(fused) < median_us(chain) for chain, fused in pairs)
    sentence = (
        f"Fused producers average {geomean_speedup(pairs).value:.2f}× the speed of the {kind} "
    )
    sentence += f"chain, and are faster on {wins} of {len(pairs)} cases."
    beside_cast = [
        (one.fused, one.cast) for one in races if one.cast and one.case["producer"] == "adaln_fp8"
    ]
    if beside_cast:
        largest = max(beside_cast, key=lambda pair: median_us(pair[1]))
        sentence += f" {case_label(largest[0].case)} takes {geomean_speedup([largest]).value:.2f}× "
        sentence += "the time of a plain cast."
    return sentence


def sections(result: Result) -> dict[str, Section]:
    races = _races(result)
    return {
        "time": _time(result, [one for one in races if not one.has_layers]),
        "layers": _layers([one for one in races if one.has_layers]),
        "host": _host(result),
        "errors": _errors(races),
        "skipped": common.not_measured(result),
        "timings": common.timings(result, baseline=CHAIN),
    }


def _chart(races: list[Race], bars: list[str]) -> go.Figure | None:
    """A view for each producer."""
    by_producer: dict[str, list[Race]] = defaultdict(list)
    for one in races:
        by_producer["All" if one.has_layers else PRODUCERS[str(one.case["producer"])]].append(one)

    def bar(key: str, listed: list[Race]) -> go.Bar:
        rows = [(one, row) for one in listed if (row := getattr(one, key))]
        return go.Bar(
            name=BARS[key][0],
            x=[case_label(one.case) for one, _ in rows],
            y=[median_us(row) for _, row in rows],
            texttemplate="%{y:,.1f}",
            textposition="outside",
            cliponaxis=False,
            marker_color=BARS[key][1],
            hovertemplate="%{y:,.2f} µs",
        )

    return charts.chart(
        "Time of one call, lower is better",
        {
            name: [bar(key, listed) for key in bars if any(getattr(one, key) for one in listed)]
            for name, listed in by_producer.items()
        },
        xaxis={"type": "category", "showgrid": False},
        yaxis={"title": {"text": "µs"}},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1.06, "yanchor": "bottom"},
    )


def _time(result: Result, races: list[Race]) -> Section:
    ceiling = result.environment.get("ceilings", {}).get("copy_gb_s")
    rows: list[list[Value]] = [
        [
            case_label(one.case),
            median_us(one.fused),
            one.gain(one.eager),
            one.gain(one.compiled),
            geomean_speedup([(one.fused, one.cast)]) if one.cast else None,
            _gb_s(one.fused),
            _gb_s(one.fused) / ceiling if ceiling else None,
        ]
        for one in races
    ]
    columns = [
        Column("Case"),
        Column("Fused, µs", fixed(1)),
        *map(Column, ("Speedup over eager", "Speedup over compiled", "Time over the cast's")),
        Column("GB/s", fixed(0)),
        Column("Share of copy speed", percent),
    ]
    text = (
        "The chain is the same arithmetic in PyTorch. The cast only narrows x: to FP8, or for "
        "six-way modulation, to bf16; a table producer reads three times as much as its cast. An "
        "output that stays in the cache can lift GB/s past the copy speed. "
        f"Times are for {mode_label(main_mode(result))}. {common.noise(result, CAST)}"
    )
    chain = "compiled" if any(one.compiled for one in races) else "eager"  # both would not fit
    figure = _chart(races, ["fused", "cast", chain])
    return Section("Producers alone", text, [figure, Table("producers", columns, rows)])


def _layers(races: list[Race]) -> Section:
    text = (
        "AdaLN followed by convrot8 layers of dim→dim. Fused, the producer makes rotated int8 "
        "once. In the chain it makes 16-bit values, which each layer quantizes for itself."
    )
    figure = _chart(races, ["fused", "compiled", "eager"])
    return Section("Producer and GEMM together", text, [figure])


def _host(result: Result) -> Section:
    races = _races(result, clock="wall") if main_mode(result).get("clock") == "device" else []
    on_device = {case_label(one.case): median_us(one.fused) for one in _races(result)}
    rows: list[list[Value]] = [
        [
            case_label(one.case),
            median_us(one.raw),
            median_us(one.fused),
            median_us(one.fused) - median_us(one.raw),
            *(median_us(row) if row else None for row in (one.eager, one.compiled)),
        ]
        for one in races
        if one.raw and median_us(one.raw) > on_device.get(case_label(one.case), 0) + 0.5
    ]
    titles = "Raw launch", "Wrapper", "Added", "Eager chain", "Compiled chain"
    columns = [Column("Case"), *(Column(f"{title}, µs", fixed(1)) for title in titles)]
    text = (
        "Calls from Python with no CUDA graph and with preallocated outputs, on the cases so small "
        "that the host sets the pace. The raw launch has its arguments packed beforehand. It and "
        "the wrapper were checked to give the same bits, eagerly and in a graph."
    )
    return Section("Host time", text, [Table("host", columns, rows)])


def _errors(races: list[Race]) -> Section:
    rows: list[list[Value]] = [
        [
            case_label(one.case),
            *(row.metrics.get("rel_error") if row else None for row in (one.fused, one.compiled)),
            one.fused.metrics.get("codes_differing"),
        ]
        for one in races
    ]
    columns = [
        Column("Case"),
        *(Column(title, percent) for title in ("Fused", "Compiled chain")),
        Column("Bytes of codes unlike the reference's", fixed(0)),
    ]
    text = (
        "Errors are against the same arithmetic in fp32 with no rounding, so they are nearly all "
        "the format's own. A sum taken in another order moves a few values to the next code."
    )
    return Section("Errors", text, [Table("errors", columns, rows)])
