"""Tables that sort in the page and download as CSV or Markdown."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import quote

from narrowlab.results.ratios import Ratio

Value = str | float | Ratio | None
BYTES = {"bytes": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9}


class Column(NamedTuple):
    title: str
    unit: str = "number"  # or percent, size, ratio, a unit of `BYTES`, or a format such as ",.1f"

    def fitted(self, values: Iterable[Any]) -> "Column":
        """With one unit for all its sizes, which suits the middle of their range."""
        if self.unit != "size":
            return self
        known = [one for one in values if isinstance(one, int | float) and one > 0] or [0]
        return self._replace(unit=_unit_for((min(known) * max(known)) ** 0.5))

    def show(self, value: float) -> str:
        if self.unit in BYTES:
            return size(value, self.unit)
        named = {"number": number, "percent": percent, "size": size, "ratio": times}
        return named[self.unit](value) if self.unit in named else _never_zero(value, self.unit)

    @property
    def heading(self) -> str:
        """For the CSV, whose cells are bare numbers in the page's unit."""
        unit = "%" if self.unit == "percent" else self.unit * (self.unit in BYTES)
        return self.title + f" ({unit})" * bool(unit)

    def bare(self, value: Value) -> Value:
        scale = 0.01 if self.unit == "percent" else BYTES.get(self.unit)
        return float(f"{value / scale:.12g}") if scale and isinstance(value, int | float) else value


def _never_zero(value: float, style: str) -> str:
    """A value too small for its `style` gets two digits of its own."""
    text = format(value, style)
    is_lost = value and style.endswith("f") and len(re.sub(r"^[-+0.,]*|\D", "", text)) < 2
    return format(Decimal(f"{value:.2g}"), "f") if is_lost and abs(value) < 1 else text


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.3g}'):g}%"


def times(ratio: float) -> str:
    return f"{_never_zero(ratio, '.2f')}×"


def size(count: float, unit: str | None = None) -> str:
    unit = unit or _unit_for(count)
    style = {"bytes": ",.0f", "GB": ",.2f"}.get(unit, ",.1f")
    return f"{_never_zero(count / BYTES[unit], style)} {unit}"


def _unit_for(count: float) -> str:
    return max(
        (unit for unit in BYTES if BYTES[unit] <= count), key=BYTES.__getitem__, default="bytes"
    )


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
        self.columns = list(map(Column.fitted, self.columns, zip(*self.rows, strict=True)))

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
            _inert(column.heading + suffix)
            for column, is_wide in zip(self.columns, wide, strict=True)
            for suffix in (("", " (low)", " (high)") if is_wide else ("",))
        )
        for row in self.rows:
            writer.writerow(
                _inert(part)
                for value, is_wide in zip(map(Column.bare, self.columns, row), wide, strict=True)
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
        return Cell(times(value.value), value.value, f"({value.low:.2f}–{value.high:.2f})")
    return Cell(column.show(value), value)


def _inert(value: Value) -> Value:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _literal(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))
