"""An executed notebook, the user's own cells included, as one HTML file that needs no network."""

from pathlib import Path
from typing import Any

import nbformat
from jinja2 import PackageLoader
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from plotly.offline import get_plotlyjs

from narrowlab.results.atomic import write_text
from narrowlab.results.wording import describe
from narrowlab.views.charts import CONFIG
from narrowlab.views.sections import PLOTLY_MIME, templates

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


def export(source: Path, target: Path, *, with_code: bool = False) -> None:
    notebook = read(source)
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    outputs = [output for cell in code for output in cell.outputs]
    if not has_run(notebook):
        raise ValueError(f"cannot export {source}: it has not been run")
    for output in outputs:
        _make_static(output.get("data", {}))
    notebook.metadata.pop("widgets", None)
    # papermill marks cells as completed even when the kernel died before them.
    raised = any(output.output_type == "error" for output in outputs)
    if raised or not all(cell.execution_count for cell in code):
        banner = "> **INCOMPLETE: this notebook did not run to its end.**"
        notebook.cells.insert(0, nbformat.v4.new_markdown_cell(banner))
    exporter = HTMLExporter(
        preprocessors=[CoalesceStreamsPreprocessor(enabled=True)],  # one line for a progress bar
        extra_loaders=[PackageLoader("narrowlab.views")],
        template_file="notebook.html.j2",
        exclude_input=not with_code,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        embed_images=True,
    )
    resources = {
        "plotly_js": get_plotlyjs(),
        "metadata": {"name": source.stem, "path": str(source.parent)},
    }
    write_text(target, exporter.from_notebook_node(notebook, resources)[0])


def has_run(notebook: Any) -> bool:
    return any(cell.get("execution_count") or cell.get("outputs") for cell in notebook.cells)


def read(source: Path) -> Any:
    try:
        notebook = nbformat.reads(source.read_text(encoding="utf-8-sig"), as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(
            f"cannot read {source}: truncated, or not a notebook ({describe(error)})"
        ) from None
    return notebook


def _make_static(data: dict[str, Any]) -> None:
    if WIDGET_MIME in data:
        data.clear()
        data["text/plain"] = "(a live control: open the notebook in JupyterLab)"
    elif figure := data.get(PLOTLY_MIME):
        figure = {"layout": {}} | figure | {"config": figure.get("config", {}) | CONFIG}
        macros = templates().get_template("parts.html.j2").module
        data.clear()
        data["text/html"] = str(macros.chart(figure))  # type: ignore[attr-defined]
    elif any(mark in data.get("text/html", "") for mark in ("window.PlotlyConfig", "cdn.plot.ly")):
        data.clear()  # another renderer's loader for plotly.js, which the page already has
        data["text/html"] = ""
