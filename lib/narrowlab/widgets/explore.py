"""Controls that measure one layer again whenever they move."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.display import display
from IPython.utils.capture import capture_output

from narrowlab.bench import ParameterError
from narrowlab.bench.runner import keep, replayed
from narrowlab.results import store
from narrowlab.results.wording import describe
from narrowlab.studies import explore
from narrowlab.views.report import Report, draw

__all__ = ["Explorer", "Parameters"]

Parameters = explore.Parameters
SHOWN = ("distribution", "layer", "skipped")
OUTLIERS = (0, 3, 10, 30, 100, 300)


class Explorer:
    """`report` holds the latest measurement."""

    report: Report

    def __init__(self, parameters: Any, measure: Callable[..., Report] | None = None) -> None:
        """`measure(parameters, shape, format, outliers)` is the notebook's; by default, ours."""
        if not parameters.formats:
            raise ParameterError("formats: name at least one beside the baseline")
        if parameters.out:
            store.check_free(parameters.out)
        self.parameters, self.measure = parameters, measure or explore.measure
        shapes = {"{}×{}→{}".format(*problem): problem for problem in parameters.problems}
        names = [format.name for format in parameters.formats]
        levels = sorted({*OUTLIERS, parameters.outliers})
        self.shape = widgets.Dropdown(options=shapes, description="M×K→N")
        self.format = widgets.Dropdown(options=names, description="Format")
        self.outliers = widgets.SelectionSlider(
            options=[(f"{level}×" if level else "none", level) for level in levels],
            value=parameters.outliers,
            description="Outliers",
            continuous_update=False,
        )
        self.status, self.output = widgets.Label(), widgets.Output()
        self.controls = self.shape, self.format, self.outliers
        for control in self.controls:
            control.observe(self._moved, "value")
        if parameters.replay:  # it has one position, and may be from another device
            self._show(draw(replayed("explore", parameters.replay)))
        else:
            self._measure()

    def keep(self) -> Report:
        """Leave the latest measurement as a run, in `out` or in a new folder."""
        self.report = keep(self.report.result, self.parameters.out)
        return self.report

    def _ipython_display_(self) -> None:
        row = widgets.HBox([*self.controls, self.status], layout={"flex_flow": "row wrap"})
        display(self.output if self.parameters.replay else widgets.VBox([row, self.output]))

    def _moved(self, change: Any) -> None:
        self.status.value = "Measuring…"
        try:
            self._measure()
        except Exception as error:  # a callback's would go to a log that nobody reads
            self.output.outputs = ()
            self.output.append_stderr(describe(error))
        finally:
            self.status.value = ""

    def _measure(self) -> None:
        position = self.shape.value, self.format.value, self.outliers.value
        self._show(self.measure(self.parameters, *position))

    def _show(self, report: Report) -> None:
        self.report = report
        # Set in one step, so that nothing flickers.
        with capture_output(stdout=False, stderr=False) as captured:
            display(report, *(report[key] for key in SHOWN if report[key].parts))
        self.output.outputs = tuple(
            {"output_type": "display_data", "data": shown.data, "metadata": {}}
            for shown in captured.outputs
        )
