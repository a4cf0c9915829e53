"""Judging what a row holds besides its time: its errors, its quality and its memory."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from narrowlab.results.schema import Row

Kind = Literal["error", "memory"]
SAMPLED = "sampled"  # in the flag of a row whose peaks are estimates
# Each as a loss, which is 0 at best.
QUALITIES: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(("rel_rmse", "kl_nats", "perplexity", "lpips", "dinov2"), float),
    "psnr_db": lambda decibels: 10 ** (-decibels / 20),
    "ssim": lambda similarity: 1 - similarity,
}
# A change of less is noise: another order of a sum, or the allocator's rounding.
NOISE = {"kernel_error": 2**-9, "error": 1e-6, "memory": 2**20}
EXACT_SIZES = ("resident_bytes", "bits_per_weight")


class Shift(NamedTuple):
    """A metric that moved beyond the threshold."""

    metric: str
    kind: Kind
    before: float
    after: float
    is_worse: bool


def shifts(before: Row, after: Row, threshold: float) -> Iterator[Shift]:
    earlier, later = _values(before), _values(after)
    is_sampled = any(SAMPLED in flag for flag in (*before.flags, *after.flags))
    for name in (name for name in earlier if name in later):
        kind = _kind(name, is_sampled)
        if kind is not None:
            noise = 0 if name in EXACT_SIZES else NOISE.get(name, NOISE[kind])
            old, new = (QUALITIES.get(name, float)(one[name]) for one in (earlier, later))
            if max(old, new) > min(old, new) * (1 + threshold) + noise:
                yield Shift(name, kind, earlier[name], later[name], new > old)


def _values(row: Row) -> dict[str, float]:
    values = {name: value for name, value in row.metrics.items() if value is not None}
    values |= {
        name: one[-1] for name, one in row.series.items() if one and name.startswith("drift")
    }
    return values | ({"psnr_db": float("inf")} if row.identical else {})


def _kind(name: str, is_sampled: bool) -> Kind | None:
    """By its name, so that a study's own metrics count too. Absolute errors follow the inputs."""
    if name in EXACT_SIZES or (name.endswith("_bytes") and not is_sampled):
        return "memory"
    is_error = name.endswith("_error") and not name.endswith("_abs_error")
    return "error" if is_error or name in QUALITIES or name.startswith("drift") else None
