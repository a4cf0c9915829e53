"""Speedups with intervals, derived from stored samples."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowlab.results.schema import Labels, Result, Row

RESAMPLES = 1000


class Ratio(NamedTuple):
    """A ratio of medians, and its bootstrap interval: 95% unless another level was asked for."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f}–{self.high:.2f})"


class Samples(list[float]):
    """A row's times, which are resampled once for all the ratios that they enter."""

    @cached_property
    def log_medians(self) -> NDArray[np.float64]:
        """Of the samples, then of each resample. The samples seed the draw, so it repeats."""
        generator = np.random.default_rng(np.array(self, dtype=np.float64).view(np.uint64))
        draws = generator.choice(self, (RESAMPLES, len(self)))
        return np.log(np.median(np.vstack([self, draws]), axis=1))


def geomean_speedup(pairs: Sequence[tuple[Row, Row]], level: float = 95) -> Ratio:
    """The geometric mean, over (baseline, contender) pairs, of the ratio of their times."""
    return geomean_ratio([(a.samples_us, b.samples_us) for a, b in pairs], level)


def geomean_ratio(pairs: Sequence[tuple[list[float], list[float]]], level: float = 95) -> Ratio:
    logs = [_log_medians(a) - _log_medians(b) for a, b in pairs]
    observed, *resampled = np.exp(np.mean(logs, axis=0))
    low, high = np.percentile(resampled, [50 - level / 2, 50 + level / 2])
    return Ratio(float(observed), float(min(low, observed)), float(max(high, observed)))


def speedup(
    result: Result,
    contender: str,
    mode: Labels,
    cases: Sequence[Labels],
    over: str | None = None,
    over_mode: Labels | None = None,
) -> Ratio | None:
    """Over `cases`, against the baseline or `over`, whose mode `over_mode` amends.

    None unless both sides were correct and timed on every case: a mean over fewer would flatter.
    """
    pairs = []
    for case in cases:
        theirs = result.select(over or result.baseline, case, mode | (over_mode or {}))
        ours = result.select(contender, case, mode)
        if not (theirs and ours and theirs[0].samples_us and ours[0].samples_us):
            return None
        pairs.append((theirs[0], ours[0]))
    return geomean_speedup(pairs) if pairs else None


def _log_medians(samples: list[float]) -> NDArray[np.float64]:
    return (samples if isinstance(samples, Samples) else Samples(samples)).log_medians
