"""The parts of a report, which show in a notebook and in the page alike."""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.io import to_json

from narrowlab.views.charts import CONFIG
from narrowlab.views.pictures import Pictures
from narrowlab.views.tables import Table

PLOTLY_MIME = "application/vnd.plotly.v1+json"


@dataclass
class Section:
    title: str
    text: str  # how to read it
    parts: list[go.Figure | Table | Pictures | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.parts = [
            part for part in self.parts if part is not None and getattr(part, "rows", True)
        ]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        show_html("note", self.text if self.parts else "Nothing to show for this run.")
        for part in self.parts:
            if isinstance(part, Table):
                show_html("table", part)
            elif isinstance(part, Pictures):
                show_html("pictures", part)
            else:
                display({PLOTLY_MIME: figure_data(part)}, raw=True)


def show_html(macro: str, *arguments: Any) -> None:
    """Display one of the page's macros in a notebook, with the style and script that it needs."""
    from IPython.display import display

    macros = templates().get_template("parts.html.j2").module
    fragment = macros.embedded(getattr(macros, macro)(*arguments))  # type: ignore[attr-defined]
    display({"text/html": str(fragment)}, raw=True)


def figure_data(figure: go.Figure) -> dict[str, Any]:
    return json.loads(to_json(figure)) | {"config": CONFIG}


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("narrowlab.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure_data"] = figure_data
    environment.tests["table"] = lambda part: isinstance(part, Table)
    environment.tests["pictures"] = lambda part: isinstance(part, Pictures)
    return environment
