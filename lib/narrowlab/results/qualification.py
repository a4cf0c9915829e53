"""Whether `auto` earns its place on each case of the FFN study."""

from collections.abc import Collection
from typing import NamedTuple

from narrowlab.results.schema import CONTROL, Labels, Result, Row

AUTO = "auto"
VARIANTS = ("mma", "simt", "decoded")
NEAR_BEST, MARGIN = 1.05, 1.02


class Verdict(NamedTuple):
    case: Labels
    auto: Row | None
    variant: Row | None  # our fastest
    baseline: Row | None  # the faster of eager and compiled
    peer: Row | None  # the fastest of the same width
    reason: str | None  # for rejecting it


def median_us(row: Row) -> float:
    return float(row.metrics["median_us"] or 0)


def verdicts(result: Result, mode: Labels) -> list[Verdict]:
    """One for each case, from the rows in `mode`."""
    by_case: dict[tuple[tuple[str, bool | int | str], ...], list[Row]] = {}
    for row in result.rows:
        rows = by_case.setdefault(tuple(row.case.items()), [])
        if row.status == "ok" and mode.items() <= row.mode.items():
            rows.append(row)
    return [_judge(dict(case), rows, result.baseline) for case, rows in by_case.items()]


def _judge(case: Labels, rows: list[Row], base: str) -> Verdict:
    def fastest(names: Collection[str]) -> Row | None:
        return min((row for row in rows if row.contender in names), key=median_us, default=None)

    peers = {row.contender for row in rows} - {AUTO, *VARIANTS, base, CONTROL}
    auto, variant, baseline = fastest([AUTO]), fastest(VARIANTS), fastest([base])
    reason = None
    if not (auto and baseline):
        reason = f"{base if auto else AUTO} was not measured"
    elif variant and (lag := median_us(auto) / median_us(variant)) > NEAR_BEST:
        reason = f"{lag - 1:.1%} slower than {variant.contender}"
    elif (gain := median_us(baseline) / median_us(auto)) < MARGIN:
        reason = f"only {gain:.2f}× {'compiled ' * bool(baseline.mode['compiled'])}{base}"
    return Verdict(case, auto, variant, baseline, fastest(peers), reason)
