"""General figures and tables over a result's DataFrame, and its report. Nothing imports torch."""

from narrowlab.results.frame import against, average
from narrowlab.views.charts import DOTTED, chart
from narrowlab.views.columns import table, wide
from narrowlab.views.downloads import Download
from narrowlab.views.figures import bars, dots, heatmap, lines, ranking, scatter, tails
from narrowlab.views.headline import CLOCKS, cost, gains, regions, setting, span
from narrowlab.views.report import Report, load
from narrowlab.views.tables import percent, size

__all__ = [
    "CLOCKS", "DOTTED", "Download", "Report", "against", "average", "bars", "chart", "cost", "dots",
    "gains", "heatmap", "lines", "load", "percent", "ranking", "regions", "scatter", "setting",
    "size", "span", "table", "tails", "wide",
]  # fmt: skip
