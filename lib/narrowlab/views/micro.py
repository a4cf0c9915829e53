"""The report of the micro study."""

from statistics import fmean
from typing import NamedTuple

import plotly.graph_objects as go

from narrowlab.results.ratios import Ratio, speedup
from narrowlab.results.schema import Labels, Result
from narrowlab.results.wording import count
from narrowlab.views import charts, common
from narrowlab.views.charts import Trace, plain
from narrowlab.views.labels import case_label, distinct, mode_label, timed_modes
from narrowlab.views.palette import colour
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent

QUESTION = "What does one linear layer gain?"
RIVAL = "fp8"


class Score(NamedTuple):
    """One format in one mode, over all shapes."""

    name: str
    mode: Labels
    ratio: Ratio
    error: float
    emulated: bool

    @property
    def label(self) -> str:
        notes = ["compiled"] * bool(self.mode["compiled"]) + ["emulated"] * self.emulated
        return self.name + (f" ({', '.join(notes)})" if notes else "")


def _cases(result: Result) -> list[Labels]:
    return distinct(row.case for row in result.rows if row.samples_us)


def _scores(result: Result, mode: Labels) -> list[Score]:
    scores = []
    for name in result.contenders:
        for is_compiled in (False, True):
            exact = mode | {"compiled": is_compiled}
            if ratio := speedup(result, name, exact, _cases(result), over_mode={"compiled": False}):
                rows = result.select(name, mode=exact)
                error = fmean(row.metrics.get("rel_error") or 0 for row in rows)
                ratio = Ratio(1, 1, 1) if (name, is_compiled) == (result.baseline, False) else ratio
                scores.append(Score(name, exact, ratio, error, any(row.emulated for row in rows)))
    return scores


def _best_of_each(result: Result, mode: Labels) -> list[Score]:
    """Fastest first. A format counts as eager unless compiling makes it clearly faster."""
    best: dict[str, Score] = {}
    for score in _scores(result, mode):
        if score.name not in best or score.ratio.low > 1.02 * best[score.name].ratio.high:
            best[score.name] = score
    return sorted(best.values(), key=lambda score: -score.ratio.value)


def finding(result: Result) -> str:
    modes, base = timed_modes(result), result.baseline
    scores = _best_of_each(result, modes[0]) if modes else []
    if not (scores := [score for score in scores if score.name != base]):
        return f"No format was measured beside {base} on every shape."

    def figures(score: Score) -> str:
        return f"{score.ratio.value:.2f}× {base} at {percent(score.error)} output error"

    first = scores[0]
    if not (faster := [score for score in scores if score.ratio.low > 1]):
        return (
            f"No format clearly beats {base} here. The closest is {first.label}: {figures(first)}."
        )
    verb, clock = "is fastest", " in device time" * (first.mode["clock"] == "device")
    if len(faster) > 1 and faster[1].ratio.high >= first.ratio.low:
        verb = f"ties with {faster[1].label} for fastest"
    sentence = f"{first.label} {verb}{clock}: {figures(first)}."
    if (accurate := min(faster, key=lambda score: score.error)) is not first:
        sentence += f" Of those that beat {base}, {accurate.label} is the most accurate: "
        sentence += f"{figures(accurate)}."
    return sentence


def sections(result: Result) -> dict[str, Section]:
    return {
        "speedup": _speedup(result),
        "shapes": _shapes(result),
        "tradeoff": _tradeoff(result),
        "skipped": common.not_measured(result),
        "timings": common.timings(result, RIVAL),
    }


def _speedup(result: Result) -> Section:
    modes, base = timed_modes(result), result.baseline
    views = {mode_label(mode): _ranking(result, mode) for mode in modes}
    bars = max((len(trace.y) for traces in views.values() for trace in traces), default=0)
    shapes = count(len(_cases(result)), "shape")
    figure = charts.chart(
        f"Speedup over eager {base}, geometric mean of {shapes}, higher is better",
        views,
        height=150 + 30 * max(bars, 4),
        xaxis={"ticksuffix": "×", "rangemode": "tozero", "showgrid": False},
        yaxis={
            "autorange": "reversed",
            "type": "category",
            "ticklabelstandoff": 8,
            "showgrid": False,
        },
        shapes=charts.parity_line("x"),
        showlegend=False,
        bargap=0.25,
    )
    text = (
        "Times are for the whole layer, quantizing the activations included, and whiskers are 95% "
        "intervals. Device time leaves out the host; the wall clock does not. Training adds the "
        f"input gradient. Error is the distance from {base}'s output, relative to its size. "
    )
    return Section("Speedup", text + common.noise(result), [figure, _summary(result)])


def _ranking(result: Result, mode: Labels) -> list[Trace]:
    order = [score.name for score in _best_of_each(result, mode)]
    scores = sorted(_scores(result, mode), key=lambda score: order.index(score.name))
    if not scores:
        return []
    names, ratios = [plain(score.label) for score in scores], [score.ratio for score in scores]
    notes = [
        f"  <b>{score.ratio.value:.2f}×</b>"
        + (f"  {percent(score.error)} error" if score.name != result.baseline else "")
        for score in scores
    ]
    bars = go.Bar(
        y=names,
        x=[ratio.value for ratio in ratios],
        orientation="h",
        error_x=charts.whiskers(ratios),
        marker={
            "color": [colour(score.name) for score in scores],
            "pattern": {"shape": ["/" if score.mode["compiled"] else "" for score in scores],
                        "fillmode": "overlay", "fgcolor": ["white"] * len(scores), "solidity": 0.2},
        },
        hovertext=list(map(str, ratios)),
        hoverinfo="y+text",
    )  # fmt: skip
    # Notes stand in one column clear of the whiskers; a last, blank point makes room for them.
    edge = max(ratio.high for ratio in ratios)
    labels = go.Scatter(
        y=[*names, names[0]],
        x=[edge] * len(names) + [1.25 * edge],
        text=[*notes, ""],
        mode="text",
        textposition="middle right",
        hoverinfo="skip",
        cliponaxis=False,
    )
    return [bars, labels]


def _summary(result: Result) -> Table:
    base, cases = result.baseline, _cases(result)
    rows: list[list[Value]] = [
        [
            score.name + " (emulated)" * score.emulated,
            mode_label(score.mode),
            score.ratio,
            speedup(result, score.name, score.mode, cases)
            if score.mode["compiled"] and score.name != base
            else None,
            speedup(result, score.name, score.mode, cases, RIVAL) if score.name != RIVAL else None,
            score.error,
            result.metric("bits_per_weight", score.name),
        ]
        for mode in timed_modes(result)
        for score in _scores(result, mode)
    ]
    columns = [
        *map(Column, ("Format", "Mode", f"vs {base}", f"vs compiled {base}", f"vs {RIVAL}")),
        Column("Output error", percent),
        Column("Bits a weight", fixed(2)),
    ]
    return Table("speedups", columns, rows, folded="These means as a table, for every mode")


def _shapes(result: Result) -> Section:
    def bars(mode: Labels) -> list[Trace]:
        traces = []
        for name in result.contenders[1:]:
            ratios = {
                case_label(case): ratio
                for case in _cases(result)
                if (ratio := speedup(result, name, mode, [case]))
            }
            if ratios:
                traces.append(
                    go.Bar(
                        name=plain(name),
                        x=list(ratios),
                        y=[ratio.value for ratio in ratios.values()],
                        error_y=charts.whiskers(list(ratios.values())),
                        marker_color=colour(name),
                        hovertemplate="%{y:.2f}×",
                    )
                )
        return traces

    # Compiled comes first, since that is how torchao is meant to be run.
    modes = [mode | {"compiled": flag} for mode in timed_modes(result) for flag in (True, False)]
    figure = charts.chart(
        f"Speedup over {result.baseline} in the same mode, higher is better",
        {mode_label(mode): bars(mode) for mode in modes},
        xaxis={"title": {"text": "M×K→N"}, "type": "category"},
        yaxis={"ticksuffix": "×"},
        shapes=charts.parity_line("y"),
        showlegend=True,
    )
    text = (
        "M tokens of K features become N features. Quantizing the tokens costs the same whatever "
        "N is, so layers with a wide output gain the most."
    )
    return Section("By shape", text, [figure])


def _tradeoff(result: Result) -> Section:
    views = {
        mode_label(mode): charts.labelled_points(
            {
                one.name: (one.ratio.value, one.error)
                for one in _best_of_each(result, mode)
                if one.error and one.name != result.baseline
            },
            "%{x:.2f}× at %{y:.2%} error",
        )
        for mode in timed_modes(result)
    }
    figure = charts.chart(
        "Output error against speedup, lower right is better",
        views,
        xaxis={"title": {"text": f"Speedup over eager {result.baseline}"}, "ticksuffix": "×"},
        yaxis=charts.log_percent_axis("Output error"),
        shapes=charts.parity_line("x"),
        showlegend=False,
    )
    text = "Each format at the faster of eager and compiled, on Gaussian weights and tokens."
    return Section("What the speed costs", text, [figure])
