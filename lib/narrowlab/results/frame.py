"""A result as a DataFrame, and speedups between its rows."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from narrowlab.results.labels import case_label, mode_label
from narrowlab.results.ratios import Ratio, Samples, geomean_ratio
from narrowlab.results.schema import Result, Row

SPEEDUP = ("speedup", "speedup_low", "speedup_high")
LEADING = ("contender", "status", "median_us", *SPEEDUP, "error", "reason")
TRAILING = (
    *("compiled", "cache", "clock", "impl", "emulated", "flags", "worker", "unmeasured"),
    *("artifacts", "series", "samples_us", "case", "mode", "timing", "label"),
)
RESERVED = (*LEADING, *TRAILING, "pass")  # so no axis can have such a name
UNKNOWN = Ratio(math.nan, math.nan, math.nan)


def frame_of(result: Result) -> pd.DataFrame:
    """A row a measurement. `speedup` is over the eager baseline, by the same clock."""
    axes = list(dict.fromkeys(name for row in result.rows for name in row.case))
    records = [_record(row) for row in result.rows]
    others = [name for record in records for name in record if name not in TRAILING]
    frame = pd.DataFrame(
        records, columns=list(dict.fromkeys([*axes, *LEADING, *others, *TRAILING]))
    )
    for name in axes:  # or one that some cases lack would turn into floats
        if frame[name].isna().any():
            frame[name] = pd.Series([row.case.get(name) for row in result.rows], dtype=object)
    frame = frame.astype({"compiled": bool, "emulated": bool, "median_us": float, "error": float})
    baseline = frame[frame.contender == result.baseline]
    frame = against(frame, baseline[~baseline.compiled], "speedup")
    return against(frame, baseline[baseline.compiled], "speedup_compiled", ("case", "mode"))


def _record(row: Row) -> dict[str, Any]:
    is_compiled = bool(row.mode.get("compiled"))
    notes = ", ".join(["compiled"] * is_compiled + ["emulated"] * row.emulated)
    named = ("contender", "status", "reason", "impl", "emulated", "worker", "unmeasured")
    return {
        **row.mode,
        **row.metrics,
        "series": row.series,
        **{name: getattr(row, name) for name in (*named, "artifacts")},
        "samples_us": Samples(row.samples_us),
        "compiled": is_compiled,
        "error": row.metrics.get("kernel_error" if row.status == "wrong" else "rel_error"),
        "flags": "; ".join(row.flags),
        "case": case_label(row.case),
        "mode": mode_label(row.mode),
        "timing": mode_label({k: v for k, v in row.mode.items() if k != "compiled"}),
        "label": row.contender + f" ({notes})" * bool(notes),
        **row.case,
    }


def against(
    frame: pd.DataFrame, rivals: pd.DataFrame, name: str, on: Sequence[str] = ("case", "timing")
) -> pd.DataFrame:
    """`frame`, with each row's speedup over the fastest of the `rivals` that matches it `on`.

    The new columns are `name`, the interval `name_low` to `name_high`, and `name_over`, the rival.
    """
    timed = rivals[rivals.samples_us.map(len) > 0].sort_values("median_us", ascending=False)
    fastest = {tuple(getattr(one, key) for key in on): one for one in timed.itertuples()}
    found = [
        fastest.get(tuple(getattr(one, key) for key in on)) if one.samples_us else None
        for one in frame.itertuples()
    ]
    pairs = [
        [] if one is None else [(one.samples_us, samples)]
        for one, samples in zip(found, frame.samples_us, strict=True)
    ]
    over = [one and "compiled " * one.compiled + one.contender for one in found]
    return _with_ratios(frame, name, pairs).assign(**{f"{name}_over": over})


def average(frame: pd.DataFrame, *by: str) -> pd.DataFrame:
    """A row for each contender and mode, with its geometric mean speedups and its mean error.

    One that lacks a case is left out, since a mean over fewer would flatter it.
    """
    cases = frame.groupby([*by, "timing"]).case.transform("nunique")
    frame = frame[frame.groupby([*by, "contender", "mode"]).case.transform("nunique") == cases]
    groups = [group for _, group in frame.groupby([*by, "contender", "mode"], sort=False)]
    means = frame.loc[[group.index[0] for group in groups]]
    for name in frame.attrs.get("ratios", ()):
        columns = [list(group[f"{name}_pairs"]) for group in groups]
        pairs = [[one for (one,) in column] if all(column) else [] for column in columns]
        means = _with_ratios(means, name, pairs)
    return means.assign(error=[group.error.mean() for group in groups])


def _with_ratios(frame: pd.DataFrame, name: str, pairs: Iterable[list[Any]]) -> pd.DataFrame:
    pairs = list(pairs)
    ratios = [geomean_ratio(listed) if listed else UNKNOWN for listed in pairs]
    values = pd.DataFrame(ratios, frame.index, [name, f"{name}_low", f"{name}_high"], float)
    frame = frame.assign(**values, **{f"{name}_pairs": pd.Series(pairs, frame.index, object)})
    frame.attrs["ratios"] = list(dict.fromkeys([*frame.attrs.get("ratios", ()), name]))
    return frame
