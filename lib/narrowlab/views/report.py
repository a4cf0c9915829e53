"""A result as a report: one HTML file that needs no network, or pieces for a notebook."""

import base64
import gzip
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from plotly.offline import get_plotlyjs

from narrowlab import cells
from narrowlab.results import store
from narrowlab.results.atomic import write_text
from narrowlab.results.frame import frame_of
from narrowlab.results.schema import CONTROL, Result
from narrowlab.results.wording import describe, suggest
from narrowlab.views import common, overview
from narrowlab.views.columns import table
from narrowlab.views.pictures import Pictures, Sheet
from narrowlab.views.sections import Part, Section, embedded, templates
from narrowlab.views.tables import Table

# The released notebooks. Each has a module in `studies`.
# Those with a module in `narrowlab.studies`, for notebooks copied from the first release.
STUDIES = ("micro", "vram_drift", "ffn", "codebook", "adaln", "images", "model", "explore")


@dataclass(repr=False)
class Page:
    """In a notebook, it shows its finding, and `page[key]` one of its sections."""

    result: Result
    question: str
    finding: str
    context: str
    warnings: list[str]
    setup: list[Table]
    sections: dict[str, Section]
    path: Path | None = None
    _button: Any = field(default=None, compare=False)  # its display in JupyterLab

    def __getitem__(self, key: str) -> Section:
        if key not in self.sections:
            raise KeyError(f"there is no section {key!r}; {suggest(key, self.sections)}")
        return self.sections[key]

    def save(self, path: str | PathLike[str]) -> None:
        for key, section in self.sections.items():  # which names their downloads
            for part in section.parts:
                if isinstance(part, Table):
                    part.name = key
        template = templates().get_template("page.html.j2")
        page = template.render(report=self, plotly_js=get_plotlyjs())
        write_text(Path(path), page)
        self.path = Path(path)
        if self._button:
            packed = base64.b64encode(gzip.compress(page.encode(), 4)).decode()
            self._button.update(embedded("link", packed), raw=True)

    def publish(self, folder: Path) -> None:
        """Save it in `folder`, and say so. In JupyterLab, a button opens it."""
        if cells.is_live():
            from IPython.display import display

            self._button = display({"text/plain": ""}, raw=True, display_id=True)
        self.keep_in(folder)
        print(f"{'Report' if self.result.complete else 'INCOMPLETE report'}: {self.path}")

    def keep_in(self, folder: Path) -> None:
        self.save(folder / store.REPORT_FILE)

    def __repr__(self) -> str:
        return "\n".join([*self.warnings, self.finding])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(embedded("opening", self) | {"text/plain": repr(self)}, raw=True)


class Report(Page):
    """A run's page, with its rows as a DataFrame. What is added to it is kept in its result."""

    def __init__(self, result: Result) -> None:
        about = common.context(result), common.warnings(result), common.setup(result)
        super().__init__(result, result.question or result.study, "", *about, {})
        self.folder: Path | None = None  # of the run, if this process made it
        try:
            stored = result.sections.items()
            self._own = {key: Section.restore(section, result.files) for key, section in stored}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the result's sections are damaged ({describe(error)})") from None
        self._frame = frame_of(result)
        self.noise = overview.noise(result, self._frame)
        timings = overview.timings(result, self._frame)
        self._last = {"skipped": common.not_measured(result), "timings": timings}
        self._refresh()

    def frame(self) -> pd.DataFrame:
        """A row a measurement: axes, contender, status, speedup and its interval, and error."""
        frame = self._frame.drop(columns=[f"{name}_pairs" for name in self._frame.attrs["ratios"]])
        frame.attrs = {}
        return frame

    def select(self, *columns: str, **labels: Any) -> pd.DataFrame:
        """The `ok` rows with those labels, without the control, the most telling mode first.

        A list matches any of its values, and `pass_` is `pass`. `columns` exist even if empty.
        """
        labels = {name.removesuffix("_"): value for name, value in labels.items()}
        wanted = dict.fromkeys([*self._frame, *columns, *labels, "pass"])
        rows = self._frame.reindex(columns=list(wanted))
        rows = rows[(rows.status == "ok") & (rows.contender != CONTROL)]
        for name, value in labels.items():
            rows = rows[rows[name].isin(value if isinstance(value, list) else [value])]
        # As it happens, the alphabet has the right order for each of the three.
        return rows.sort_values(["cache", "clock", "pass"], kind="stable")

    def timed(self, *columns: str, **labels: Any) -> pd.DataFrame:
        """Like `select`, for timings by the best clock and cache, unless `labels` name others."""
        first = self.select().dropna(subset="median_us")[:1]
        best = {name: list(first[name]) for name in ("cache", "clock")}
        return self.select(*columns, **best | labels).dropna(subset="median_us")

    def add(self, title: str, *parts: Any, text: str = "", key: str | None = None) -> Section:
        """Put plotly figures and DataFrames into the report, in place of any with that title."""
        key = key or re.sub(r"\s+", "-", title.strip().lower())
        self._own[key] = section = Section(title, " ".join(text.split()), list(map(_part, parts)))
        self.result.sections[key] = section.stored()
        self._refresh()
        return replace(section, shows_title=True)

    def conclude(self, finding: str, overview: bool = True) -> Self:
        """Open with `finding`. Without `overview`, the general figures are left out."""
        self.result.finding, self.result.overview = finding, overview
        self._refresh()
        return self

    def pictures(self, rows: pd.DataFrame, caption: str, names: list[str]) -> Part | None:
        """The rows' images under a wipe slider, against the baseline's, with their `names`."""
        sheets = [
            Sheet(name, text, file, self.result.files.get(file, b""))
            for name, text, files in rows[["contender", caption, "artifacts"]].values
            for file in files
        ]
        sheets.sort(key=lambda sheet: sheet.name != self.result.baseline)
        has_reference = sheets and sheets[0].name == self.result.baseline
        return Pictures(sheets, names).or_missing() if has_reference else None

    @cached_property
    def _overview(self) -> tuple[str, dict[str, Section]]:
        rows = self.select()
        return overview.finding(self.result, rows), overview.sections(self.result, rows, self.noise)

    def _refresh(self) -> None:
        result = self.result
        self.finding = result.finding or self._overview[0]
        self.sections = (self._overview[1] if result.overview else {}) | self._own
        self.sections |= {key: one for key, one in self._last.items() if key not in self._own}
        if self.folder:
            store.write(result, self.folder)
            self.keep_in(self.folder)

    def keep_in(self, folder: Path) -> None:
        from narrowlab.views.index import update_indexes  # which draws reports itself

        super().keep_in(folder)
        self.folder = folder
        update_indexes(folder, self)


def _part(given: Any) -> Part | None:
    if isinstance(given, pd.DataFrame):  # a named index, as from a pivot, becomes columns
        return table(given.reset_index() if any(given.index.names) else given)
    if not isinstance(given, Part | None):
        raise TypeError(f"a report takes plotly figures and DataFrames, not {type(given).__name__}")
    return given


def draw(result: Result) -> Report:
    """A run of the first release holds no figures, nor does one that was stopped. If the study is
    one of ours, its notebook's cells draw them.
    """
    is_drawn = result.question is not None and (result.complete or result.sections)
    if is_drawn or result.study not in cells.notebooks():
        return Report(result)
    if result.question not in (None, title := cells.title(result.study)):
        return Report(result)  # a study of the user's, under the same name
    update = {"question": title, "sections": {}}
    report = Report(result.model_copy(update=update))
    try:
        names = cells.execute(result.study, "report", {"report": report})
        names.get("draw", id)(report)  # explore.ipynb draws at each move, and so has a function
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # in an edited file
        report.warnings.append(f"Not all of its figures could be drawn ({describe(error)}).")
    return report


def write_unfinished(result: Result, folder: Path) -> None:
    """What a run leaves as its report if it is killed before it can draw one."""
    page = templates().get_template("unfinished.html.j2").render(question=result.question)
    write_text(folder / store.REPORT_FILE, page)


def load(run: str | PathLike[str]) -> Report:
    """A stored run, from its folder or its result.json. Nothing changes it on disk."""
    return draw(store.read(Path(run).expanduser()))
