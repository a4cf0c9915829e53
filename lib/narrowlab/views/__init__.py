"""General figures and tables over a result's DataFrame, and its report. Nothing imports torch."""

from narrowlab.results.frame import against, average
from narrowlab.views.charts import DOTTED, chart
from narrowlab.views.columns import table, wide
from narrowlab.views.figures import bars, dots, heatmap, lines, ranking, scatter
from narrowlab.views.overview import CLOCKS
from narrowlab.views.report import Report, load
from narrowlab.views.tables import percent, size

__all__ = [
    "CLOCKS", "DOTTED", "Report", "against", "average", "bars", "chart", "dots", "heatmap", "lines",
    "load", "percent", "ranking", "scatter", "size", "table", "wide",
]  # fmt: skip
