"""The recipes beside the uniform formats, on the held-out inputs."""

from typing import NamedTuple

import plotly.graph_objects as go

from narrowlab.results.layerwise import ASSIGNMENT, BITS, BYTES, QUALITY, RECIPE, WHOLE_MODEL
from narrowlab.results.ratios import speedup
from narrowlab.results.schema import Labels, Result, Row
from narrowlab.views import charts, common
from narrowlab.views.pictures import Pictures, Sheet
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent


def figures(value: float) -> str:
    return f"{value:.3g}"


class Loss(NamedTuple):
    """What the contenders are ranked by."""

    metric: str
    name: str
    column: Column
    piece: str  # of the held-out inputs, with a value each
    damage: str  # what the solver adds up


KL = Loss("kl_nats", "KL", Column("KL, nats", figures), "windows", "KL in nats a token")
ERROR = Loss("rel_error", "error", Column("Error", percent), "parts", "squared relative error")
OTHERS = {
    "perplexity": Column("Perplexity", fixed(2)),
    "psnr_db": Column("PSNR, dB", fixed(1)),
    "ssim": Column("SSIM", fixed(4)),
    "lpips": Column("LPIPS", fixed(4)),
    "dinov2": Column("DINOv2 distance", fixed(4)),
}


def loss_of(result: Result) -> Loss:
    if any(KL.metric in row.metrics for row in result.rows):
        return KL
    return ERROR._replace(piece="images") if any(row.artifacts for row in result.rows) else ERROR


def _bits(row: Row) -> float:
    return float(row.metrics["bits_per_weight"] or 0)


def _judged(result: Result) -> list[Row]:
    return sorted(result.select(mode=QUALITY), key=_bits)


def _is_recipe(row: Row) -> bool:
    return row.contender.startswith(RECIPE)


def finding(result: Result) -> str:
    rows = _judged(result)
    loss, sentences = loss_of(result), []
    if verdicts := [_verdict(row, rows, loss) for row in rows if _is_recipe(row)]:
        sentences.append(
            f"Held-out {loss.name} of {rows[0].case['model']}, recipe against this run's best "
            f"uniform format that fits: {'; '.join(verdicts)}."
        )
    sentences += [
        f"There is no recipe for {row.contender.removeprefix(RECIPE)}: {row.reason}."
        for row in result.rows
        if row.mode == ASSIGNMENT and row.status != "ok"
    ]
    return " ".join(sentences) or "No recipe was judged."


def _value(row: Row, loss: Loss) -> float:
    return float(row.metrics[loss.metric] or 0)


def _rival(recipe: Row, rows: list[Row], loss: Loss) -> Row | None:
    """The best uniform format within the recipe's budget."""
    budget = recipe.contender.removeprefix(RECIPE)
    fitting = [row for row in rows if not _is_recipe(row) and _fits(row, budget)]
    return min(fitting, key=lambda row: _value(row, loss), default=None)


def _verdict(recipe: Row, rows: list[Row], loss: Loss) -> str:
    show, rival = loss.column.show, _rival(recipe, rows, loss)
    ours = f"in {recipe.contender.removeprefix(RECIPE)}, {show(_value(recipe, loss))}"
    if rival is None:
        return f"{ours}, and none fits"
    return f"{ours} against {show(_value(rival, loss))} for {rival.contender}"


def _tally(recipe: Row, rows: list[Row], loss: Loss) -> str:
    """Whether the lead holds across the held-out inputs."""
    if (rival := _rival(recipe, rows, loss)) is None:
        return ""
    pairs = list(zip(recipe.series[loss.metric], rival.series[loss.metric], strict=True))
    wins = sum(ours < theirs for ours, theirs in pairs)
    return f"beats {rival.contender} in {wins} of {len(pairs)} {loss.piece}"


def _fits(row: Row, budget: str) -> bool:
    amount, unit = budget.split()
    if unit == BITS:
        return _bits(row) <= float(amount)
    return float(row.metrics["resident_bytes"] or 0) <= float(amount) * BYTES[unit]


def quality(result: Result) -> Section:
    rows, loss = _judged(result), loss_of(result)
    timed: Labels = {"pass": WHOLE_MODEL}

    def cells(row: Row) -> list[Value]:
        name, median = row.contender, result.metric("median_us", row.contender, mode=timed)
        damage = result.metric("damage", name)
        return [
            name + " (emulated)" * row.emulated,
            _bits(row),
            row.metrics["resident_bytes"],
            row.metrics[loss.metric],
            damage if loss is KL else None,
            *map(row.metrics.get, OTHERS),
            None if median is None else median / 1e3,
            None if name == result.baseline else speedup(result, name, timed, [row.case]),
            _tally(row, rows, loss) if _is_recipe(row) else "; ".join(row.flags),
        ]

    columns = [
        Column("Format"),
        Column("Bits a weight", fixed(2)),
        Column("Model", lambda size: f"{size / 1e6:,.1f} MB"),
        loss.column,
        Column("Predicted KL", figures),
        *OTHERS.values(),
        Column("One call, ms", fixed(1)),
        Column(f"vs {result.baseline}"),
        Column("Notes"),
    ]
    text = (
        f"Against {result.baseline}, on inputs that had no part in choosing the recipes. Bits are "
        "over the layers that can be converted, scales included. "
    )
    if tokens := result.metric("held_out_tokens", result.baseline):
        text += (
            f"KL is the mean over {tokens:,.0f} tokens; the prediction adds up each layer's own "
            "damage on the other part of the text, and flatters a recipe, which was chosen by it. "
        )
    if reason := next(filter(None, (row.unmeasured.get("lpips") for row in rows)), None):
        text += f"There is no LPIPS: {reason}. "
    text += f"Recipes are chosen for quality, not for speed. {common.noise(result)}"
    table = Table("quality", columns, list(map(cells, rows)))
    return Section("Size against quality", text, [_frontier(result, rows, loss), table])


def _frontier(result: Result, rows: list[Row], loss: Loss) -> go.Figure | None:
    points = {
        row.contender: (_bits(row), value) for row in rows if (value := row.metrics[loss.metric])
    }
    dots = charts.labelled_points(points, f"%{{x:.2f}} bits, {loss.name} %{{y:.3g}}")
    for name, dot in zip(points, dots, strict=True):
        if name.startswith(RECIPE):
            marker = {"symbol": "star", "size": 18, "color": charts.INK}
            font = {"color": charts.INK, "weight": 600}
            dot.update(marker=marker, textfont=font, textposition="bottom left")
    axis = {"title": {"text": "KL, nats a token"}, "type": "log", "dtick": "D2", "tickformat": "~g"}
    return charts.chart(
        f"Held-out {loss.name} against size; lower left is better",
        {"": dots},
        xaxis={"title": {"text": "Bits a converted weight"}},
        yaxis=axis if loss is KL else charts.log_percent_axis("Relative error"),
        showlegend=False,
    )


def pictures(result: Result) -> Section:
    rows = sorted(_judged(result), key=lambda row: row.contender != result.baseline)
    sheets = [
        Sheet(row.contender, f"{_bits(row):.2f} bits", result.files[name])
        for row in rows
        for name in row.artifacts
        if name in result.files
    ]
    text = "The held-out images. Choose a format, and drag across the left picture."
    if not sheets or sheets[0].name != result.baseline:
        return Section("The pictures", text)
    captions = [f"Image {index + 1}" for index in range(len(rows[0].series["ssim"]))]
    return Section("The pictures", text, [Pictures(sheets, captions)])
