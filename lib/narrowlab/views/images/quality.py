"""The images, and how far they are from the dense model's."""

import plotly.graph_objects as go

from narrowlab.results.schema import UNRELATED, Result, Row
from narrowlab.results.wording import count
from narrowlab.views import charts
from narrowlab.views.charts import Trace, plain
from narrowlab.views.images.names import is_format, rows_of, shade
from narrowlab.views.pictures import Pictures, Sheet
from narrowlab.views.sections import Section
from narrowlab.views.tables import Column, Table, Value, fixed, percent, size

PER_IMAGE = {"lpips": "LPIPS", "dinov2": "DINOv2 distance", "ssim": "SSIM"}


def _psnr(row: Row) -> float:
    return float("inf") if row.identical else float(row.metrics["psnr_db"] or 0)


def _decibels(row: Row) -> str:
    return "identical" if row.identical else f"{_psnr(row):.1f} dB"


def finding(result: Result) -> str:
    rows = [row for row in rows_of(result, "quality") if is_format(result, row)]
    if not rows:
        return "No format's images were judged."
    best, worst = max(rows, key=_psnr), min(rows, key=_psnr)
    sentence = (
        f"Over {count(len(best.series['ssim']), 'image')} of {best.case['model']}, "
        f"{best.contender} is closest to {result.baseline}: "
        f"{_decibels(best)}, SSIM {best.metrics['ssim']:.3f}."
    )
    if worst is not best:
        sentence += f" {worst.contender} is furthest, at {_decibels(worst)}."
    for row in result.select(UNRELATED):
        sentence += f" Another seed scores {_decibels(row)}."
    return sentence


def pictures(result: Result) -> Section:
    rows = rows_of(result, "quality")
    sheets = [
        Sheet(row.contender, "reference" if row is rows[0] else _decibels(row), result.files[name])
        for row in rows
        for name in row.artifacts
        if name in result.files
    ]
    text = (
        "Choose a format above, and drag across the left picture. The map on the right shows each "
        "pixel's largest difference over its three channels: black for none, then red, yellow and "
        "white. All formats start from the same noise."
    )
    lost: list[list[Value]] = [
        [name] for row in rows for name in row.artifacts if name not in result.files
    ]
    missing = Table("missing", [Column("Not found beside result.json")], lost)
    if not sheets or sheets[0].name != result.baseline:
        return Section("The pictures", "The reference images are missing.", [missing])
    prompts, each = result.parameters["prompts"] or [""], result.parameters["images"]
    captions = [
        f"{number}: {prompt}" if prompt else f"Image {number}"
        for number, prompt in enumerate((one for one in prompts for _ in range(each)), 1)
    ]
    return Section("The pictures", text, [Pictures(sheets, captions), missing])


def metrics(result: Result) -> Section:
    rows = [row for row in rows_of(result, "quality") if row.contender != result.baseline]
    columns = {
        "psnr_db": Column("PSNR, dB", fixed(1)),
        "ssim": Column("SSIM", fixed(4)),
        "lpips": Column("LPIPS", fixed(4)),
        "dinov2": Column("DINOv2 distance", fixed(4)),
    }
    coverage = {
        "converted_share": Column("Weights converted", percent),
        "resident_bytes": Column("Denoiser's weights", size),
    }
    cells: list[list[Value]] = [
        [
            row.contender + " (emulated)" * row.emulated,
            *(row.unmeasured.get(name) or row.metrics.get(name) for name in columns),
            *(result.metric(name, row.contender) for name in coverage),
        ]
        for row in rows
    ]
    text = (
        f"Against {result.baseline}'s images. PSNR is over all their pixels, and the others are "
        f"means. “{UNRELATED}” is the unquantized model on other noise, and so the score of "
        "an unrelated picture. Every format converts the same layers."
    )
    if result.parameters.get("convolutions"):
        text += " Convolutions are decoded on each call, and their activations are not quantized."
    if any("dinov2" in row.series for row in rows):
        text += " DINOv2 distance is one minus a cosine of features, and is not on LPIPS's scale."
    table = Table("quality", [Column("Format"), *columns.values(), *coverage.values()], cells)
    return Section("Quality", text, [table, _spread(result, rows)])


def _spread(result: Result, rows: list[Row]) -> go.Figure | None:
    def dots(metric: str) -> list[Trace]:
        return [
            go.Scatter(
                x=values,
                y=[plain(row.contender)] * len(values),
                customdata=list(range(1, len(values) + 1)),
                mode="markers",
                marker={"color": shade(result, row), "size": 10, "opacity": 0.6},
                hovertemplate="image %{customdata}: %{x:.4f}<extra></extra>",
                cliponaxis=False,
            )
            for row in rows
            if (values := row.series.get(metric))
        ]

    layouts = {
        title: {
            "xaxis.title.text": f"{title}; {'right' if metric == 'ssim' else 'left'} is better",
            "xaxis.autorange": True,
        }
        for metric, title in PER_IMAGE.items()
    }
    return charts.chart(
        "Each image against its reference",
        {title: dots(metric) for metric, title in PER_IMAGE.items()},
        height=170 + 30 * max(len(rows), 3),
        layouts=layouts,
        yaxis={"autorange": "reversed", "type": "category", "ticklabelstandoff": 8},
        showlegend=False,
    )
