"""Tables that sort in the page and download as CSV or Markdown."""

import csv
import io
import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from narrowlab.results.ratios import Ratio

Value = str | float | Ratio | None


class Link(str):
    """Text that leads to `url` in a page, and is plain text anywhere else."""

    url: str

    def __new__(cls, text: str, url: str) -> "Link":
        self = super().__new__(cls, text)
        self.url = url
        return self


class Column(NamedTuple):
    title: str
    unit: str = "number"  # or percent, size, ratio, or a format such as ",.1f"

    def show(self, value: float) -> str:
        """The CSV keeps numbers unrounded."""
        named = {"number": number, "percent": percent, "size": size, "ratio": "{:.2f}×".format}
        return named[self.unit](value) if self.unit in named else format(value, self.unit)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.3g}'):g}%"


def size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.{2 if name == 'GB' else 1}f} {name}"


class Cell(NamedTuple):
    text: str
    number: float | None  # to sort by
    interval: str = ""


@dataclass
class Table:
    name: str
    columns: list[Column]
    rows: list[list[Value]]
    folded: str | None = None  # a long table hides behind this caption

    def __post_init__(self) -> None:
        """Columns with nothing in them are left out."""
        used = [
            any(row[index] not in (None, "") for row in self.rows)
            for index in range(len(self.columns))
        ]
        self.columns = [column for column, keep in zip(self.columns, used, strict=True) if keep]
        self.rows = [
            [value for value, keep in zip(row, used, strict=True) if keep] for row in self.rows
        ]

    @property
    def cells(self) -> list[list[Cell]]:
        return [list(map(_cell, self.columns, row)) for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [
            any(cell.number is not None for cell in cells)
            for cells in zip(*self.cells, strict=True)
        ]

    def csv(self) -> str:
        """A ratio takes three columns: its value, and the ends of its interval."""
        wide = [
            any(isinstance(value, Ratio) for value in values)
            for values in zip(*self.rows, strict=True)
        ]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(
            _inert(column.title + suffix)
            for column, is_wide in zip(self.columns, wide, strict=True)
            for suffix in (("", " (low)", " (high)") if is_wide else ("",))
        )
        for row in self.rows:
            writer.writerow(
                _inert(part)
                for value, is_wide in zip(row, wide, strict=True)
                for part in (value if isinstance(value, Ratio) else [value] * (3 if is_wide else 1))
            )
        return text.getvalue()

    def markdown(self) -> str:
        lines = [
            [_literal(column.title) for column in self.columns],
            ["---:" if is_number else "---" for is_number in self.numeric],
            *(
                [_literal(f"{cell.text} {cell.interval}".strip()) for cell in row]
                for row in self.cells
            ),
        ]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    @property
    def downloads(self) -> list[tuple[str, str, str]]:
        """The label, file name and data URL of each. Excel needs the BOM to read UTF-8."""
        kinds = ("CSV", "csv", "\ufeff" + self.csv()), ("Markdown", "md", self.markdown())
        return [
            (label, f"{self.name}.{end}", f"data:text/{label.lower()};charset=utf-8,{quote(text)}")
            for label, end, text in kinds
        ]


def _cell(column: Column, value: Value) -> Cell:
    if value is None or isinstance(value, str):
        return Cell("–" if value is None else value, None)
    if isinstance(value, Ratio):
        return Cell(f"{value.value:.2f}×", value.value, f"({value.low:.2f}–{value.high:.2f})")
    return Cell(column.show(value), value)


def _inert(value: Value) -> Value:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _literal(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))
