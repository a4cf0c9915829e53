"""The parts of a report, which show in a notebook and in the page alike, and are kept as data."""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.io import to_json
from plotly.offline import get_plotlyjs

from narrowlab.cells import is_live
from narrowlab.results.ratios import Ratio
from narrowlab.views.charts import CONFIG
from narrowlab.views.downloads import Download
from narrowlab.views.pictures import Pictures, Sheet
from narrowlab.views.tables import Column, Table

PLOTLY_MIME = "application/vnd.plotly.v1+json"

Part: TypeAlias = go.Figure | Table | Pictures | Download


@dataclass
class Section:
    title: str
    text: str  # how to read it
    parts: list[Part | None] = field(default_factory=list)
    shows_title: bool = False  # in a notebook

    def __post_init__(self) -> None:
        self.parts = [
            part for part in self.parts if part is not None and getattr(part, "rows", True)
        ]

    def stored(self) -> dict[str, Any]:
        parts = [_stored(part) for part in self.parts]
        return json.loads(json.dumps({"title": self.title, "text": self.text, "parts": parts}))

    @classmethod
    def restore(cls, stored: dict[str, Any], files: dict[str, bytes]) -> "Section":
        parts = [_restored(part, files) for part in stored["parts"]]
        return cls(stored["title"], stored["text"], parts)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        text = self.text if self.parts else "Nothing to show for this run."
        display(embedded("note", text, self.title * self.shows_title), raw=True)
        for part in self.parts:
            if not isinstance(part, go.Figure):
                display(embedded("part", part), raw=True)
            else:  # JupyterLab draws the first, and nbconvert keeps the second
                html = ("" if is_live() else next(_plotly_js, "")) + _macro(
                    "chart", figure_data(part)
                )
                display({PLOTLY_MIME: figure_data(part), "text/html": html}, raw=True)


_plotly_js = (f"<script>{read()}</script>" for read in [get_plotlyjs])  # once in a notebook


def _stored(part: Part | None) -> dict[str, Any]:
    if isinstance(part, Table):
        return {"table": vars(part)}
    if isinstance(part, Download):
        return {"download": part}
    if isinstance(part, Pictures):
        return {"sheets": [sheet[:3] for sheet in part.sheets], "captions": part.captions}
    return {"figure": json.loads(to_json(part))}


def _restored(part: dict[str, Any], files: dict[str, bytes]) -> Part:
    if table := part.get("table"):
        rows = [
            [Ratio(*value) if isinstance(value, list) else value for value in row]
            for row in table["rows"]
        ]
        columns = [Column(*column) for column in table["columns"]]
        return Table(table["name"], columns, rows, table["folded"])
    if "download" in part:
        return Download(*map(str, part["download"]))
    if "sheets" in part:
        sheets = [
            Sheet(name, caption, file, files.get(file, b""))
            for name, caption, file in part["sheets"]
        ]
        return Pictures(sheets, part["captions"]).or_missing()
    return go.Figure(part["figure"], skip_invalid=True)  # it may be from another plotly


def embedded(macro: str, *arguments: Any) -> dict[str, str]:
    """One of the page's macros as a notebook's output, with the style and script that it needs."""
    return {"text/html": _macro("embedded", Markup(_macro(macro, *arguments)))}


def _macro(name: str, *arguments: Any) -> str:
    macro = getattr(templates().get_template("parts.html.j2").module, name)
    return str(macro(*arguments))


def figure_data(figure: go.Figure) -> dict[str, Any]:
    return {"layout": {}} | json.loads(to_json(figure)) | {"config": CONFIG}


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
    environment.tests["download"] = lambda part: isinstance(part, Download)
    return environment
