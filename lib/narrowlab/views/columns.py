"""How a DataFrame's columns are titled and written, in tables and on axes."""

import math
from typing import Any

import pandas as pd

from narrowlab.results.ratios import Ratio
from narrowlab.results.wording import suggest
from narrowlab.views.tables import Column, Table, Value

Spec = str | tuple[str, ...]  # a column's name; or that, its title and perhaps its unit

KNOWN = {
    "label": Column("Contender"),
    "impl": Column("Implementation"),
    "median_us": Column("Median µs", ",.1f"),
    "speedup": Column("Speedup", "ratio"),
    "error": Column("Output error", "percent"),
    "gradient_error": Column("Gradient error", "percent"),
    "weight_error": Column("Weight error", "percent"),
    "bits_per_weight": Column("Bits a weight", ".2f"),
    "resident_bytes": Column("Weights", "size"),
    "max_abs_error": Column("Max absolute error", ".1e"),
    "psnr_db": Column("PSNR, dB", ".1f"),
    "ssim": Column("SSIM", ".4f"),
    "lpips": Column("LPIPS", ".4f"),
    "dinov2": Column("DINOv2 distance", ".4f"),
}


def described(frame: pd.DataFrame, spec: Spec, unit: str = "number") -> tuple[str, Column]:
    name, *rest = spec if isinstance(spec, tuple) else (spec,)
    if len(frame) and name not in frame and not rest and name not in KNOWN:
        raise KeyError(f"there is no column {name!r}; {suggest(name, map(str, frame.columns))}")
    plain = name in ("contender", "case", "mode", "worker", "flags")
    unit = "ratio" if f"{name}_low" in frame else unit
    default = KNOWN.get(name, Column(name.capitalize() if plain else str(name), unit))
    return name, Column(*rest, *default[len(rest) :])


def table(
    frame: pd.DataFrame, *columns: Spec, unit: str = "number", folded: str | None = None
) -> Table:
    """Of `columns`, or of them all. Empty ones are left out, and a speedup shows its interval."""
    chosen = [described(frame, spec, unit) for spec in columns or frame.columns]
    rows = [[_value(record, name) for name, _ in chosen] for record in frame.to_dict("records")]
    return Table("table", [column for _, column in chosen], rows, folded)


def _value(record: dict[str, Any], name: str) -> Value:
    value = record.get(name)
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return None
    if f"{name}_low" in record:
        return Ratio(value, record[f"{name}_low"], record[f"{name}_high"])
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and math.isfinite(value) else str(value)


def wide(frame: pd.DataFrame, index: str, columns: str, values: str) -> pd.DataFrame:
    """A row for each `index`, and a column for each of `columns`, both in their order."""
    cells: dict[Any, dict[Any, Any]] = {}
    for key, column, value in frame.reindex(columns=[index, columns, values]).dropna().values:
        cells.setdefault(key, {index: key}).setdefault(column, value)
    return pd.DataFrame(cells.values(), columns=None if cells else [index])
