"""What can be said of any study: who won, by how much, at what error, and every timing."""

from collections import Counter, defaultdict
from typing import Any

import pandas as pd

from narrowlab.results.frame import SPEEDUP, against, average
from narrowlab.results.schema import CONTROL, Result
from narrowlab.results.wording import count
from narrowlab.views import figures, headline
from narrowlab.views.columns import Spec, table
from narrowlab.views.sections import Section

NEAR = 1.02  # a lead of less is a tie, whatever the intervals say


def finding(result: Result, timed: pd.DataFrame) -> str:
    """From the most telling mode, which `timed` starts with."""
    base, timed = result.baseline, timed.dropna(subset="speedup")
    timed = timed[timed.timing.isin(timed.timing[:1])]
    if not any(timed.contender != base):
        return f"Nothing was measured beside {base}."
    lead, found = headline.setting(result, timed), _regions(timed, base)
    if len(found) > 1 or len(found[0].outcomes) > 1:
        phrases = [_winner(one, base) for one in found]
        return f"{lead} the fastest depends on the case. It is {'; '.join(phrases)}."
    scores = [one for one in _best_of_each(average(timed)).itertuples() if one.contender != base]
    if not scores:
        return f"Nothing was measured beside {base} on every case."

    def figures(mean: Any) -> str:
        rows = timed[(timed.contender == mean.contender) & (timed["mode"] == mean.mode)]
        ends, cost = headline.span(rows.speedup), headline.cost(rows)
        ends = f" ({ends} by case)" * (" to " in ends)
        return f"{mean.speedup:.2f}× {base}{ends}" + f" at {cost}" * bool(cost)

    first, where = scores[0], found[0].where
    if not (faster := [one for one in scores if one.speedup_low > 1]):
        closest = f"The closest is {first.label}: {figures(first)}."
        return f"{lead} nothing clearly beats {base} {where}. {closest}"
    first, verb = faster[0], "is fastest"
    if len(faster) > 1 and faster[1].speedup_high >= first.speedup_low:
        verb = f"ties with {faster[1].label} for fastest"
    sentence = f"{lead} {first.label} {verb} {where}: {figures(first)}."
    if (accurate := min(faster, key=lambda one: one.error)).error < 0.99 * first.error:
        sentence += f" Of those that beat {base}, {accurate.label} is the most accurate: "
        sentence += f"{figures(accurate)}."
    return sentence


def _winner(region: headline.Region, base: str) -> str:
    names, rows = " or ".join(region.outcomes), region.rows
    if region.outcomes == [base]:
        return f"{base} itself {region.where}"
    cost = headline.cost(rows[rows.label != base])
    figures = f"{headline.span(rows.speedup)} {base}" + f", {cost}" * bool(cost)
    return f"{names}{', by shape,' * (len(region.outcomes) > 1)} {region.where} ({figures})"


def _regions(timed: pd.DataFrame, base: str) -> list[headline.Region]:
    winners = _winners(timed, base)
    return headline.regions(winners, list(winners.label))


def _winners(timed: pd.DataFrame, base: str) -> pd.DataFrame:
    """A row for each case. Ties go to whoever ties most often, so that noise names no winner."""
    cases, tied = defaultdict(list), []
    for one in timed[["case", "label", "compiled", "error", *SPEEDUP]].itertuples():
        cases[one.case].append(one)
    for rows in cases.values():
        best = max(rows, key=lambda one: one.speedup)
        least = min(best.speedup_low, best.speedup / NEAR)
        tied.append([one for one in rows if one.speedup_high >= least])
    often = Counter(one.label for rows in tied for one in rows)

    def rank(one: Any) -> tuple[Any, ...]:
        return -often[one.label], one.label != base, one.compiled, round(one.error, 3), one.label

    return timed.loc[[min(rows, key=rank).Index for rows in tied]]


def _best_of_each(scores: pd.DataFrame) -> pd.DataFrame:
    """Fastest first. A contender counts as eager unless compiling makes it clearly faster."""
    best: dict[tuple[str, str], Any] = {}
    for one in scores.sort_values("compiled", kind="stable").itertuples():
        known = best.setdefault((one.timing, one.contender), one)
        if one.speedup_low > NEAR * known.speedup_high:
            best[one.timing, one.contender] = one
    return _fastest_first(scores[scores.index.isin([one.Index for one in best.values()])])


def _fastest_first(scores: pd.DataFrame) -> pd.DataFrame:
    """Within each mode, with a contender's eager and compiled rows together."""
    best = scores.groupby(["timing", "contender"]).speedup.transform("max")
    order = scores.assign(first=pd.factorize(scores.timing)[0], second=-best)
    return scores.loc[order.sort_values(["first", "second"], kind="stable").index]


def noise(result: Result, frame: pd.DataFrame) -> str:
    """What the contender that was entered twice scored against itself."""
    control, twice = (frame[frame.contender == name] for name in (CONTROL, result.control))
    scored = against(control, twice, "noise", ("case", "mode")).dropna(subset="noise")
    for one in average(scored).sort_values("mode").itertuples():
        interval = f"{one.noise:.3f}× ({one.noise_low:.3f}–{one.noise_high:.3f})"
        return f"As a control, {result.control} against itself gives {interval}."
    return ""


def _with_rivals(result: Result, timed: pd.DataFrame) -> tuple[pd.DataFrame, list[Spec]]:
    rival = timed[timed.contender == result.rival]
    return against(timed, rival, "rival", ("case", "mode")), [
        ("speedup", f"vs {result.baseline}"),
        ("speedup_compiled", f"vs compiled {result.baseline}"),
        ("rival", f"vs {result.rival}"),
    ]


def _with_views(timed: pd.DataFrame, base: str) -> pd.DataFrame:
    """A view is a way of timing, and among its cases those that have the same winner."""
    places = {}
    for timing, rows in timed.groupby("timing", sort=False):
        found = _regions(rows, base)
        for region in found:
            for case, label in region.rows[["case", "label"]].values:
                words = [region.where] * (len(found) > 1)
                words += [f"where {label} wins"] * (len(region.outcomes) > 1)
                places[timing, case] = "".join(f", {one}" for one in words)
    keys = zip(timed.timing, timed.case, strict=True)
    place = pd.Series(map(places.get, keys), timed.index, object)
    return timed.assign(place=place, view=timed.timing.astype(object) + place)


def sections(result: Result, timed: pd.DataFrame, control: str) -> dict[str, Section]:
    timed, ratios = _with_rivals(result, timed.dropna(subset="speedup"))
    base, means = result.baseline, average(_with_views(timed, result.baseline), "view")
    means = _fastest_first(
        means.assign(timing=means.view, mode=means["mode"].astype(object) + means.place)
    )
    cases = ", geometric mean over cases" * (timed.case.nunique() > 1)
    title = f"Speedup over eager {base}{cases}, higher is better"
    ranking = figures.ranking(means, title, "speedup", menu="timing", errors=True)
    columns = "label", "mode", *ratios, "error", "bits_per_weight"
    summary = table(means, *columns, folded="These means as a table, for every mode")
    text = (
        "Whiskers are 95% intervals. Device time leaves out the host; the wall clock does not. "
        "Error is the distance from the reference's output, relative to its size without any bias "
        f"or residual. {control}"
    ) + " Cases whose winners differ are in separate views." * bool(any(means.place))

    # Compiled comes first, since that is how libraries are meant to be run.
    rows = against(timed, timed[timed.contender == base], "speedup", ("case", "mode"))
    rows = rows[rows.contender != base].assign(order=lambda rows: pd.factorize(rows.timing)[0])
    rows = rows.sort_values(["order", "compiled"], ascending=[True, False], kind="stable")
    title = f"Speedup over {base} in the same mode, higher is better"
    by_case = figures.bars(rows, title, "case", "speedup", menu="mode")

    best, title = _best_of_each(means), "Output error against speedup, lower right is better"
    costs = figures.scatter(best[best.contender != base], title, "speedup", "error", menu="timing")
    shapes = "In M×K→N, M tokens of K features become N features." * ({*"MKN"} <= {*timed})
    chosen = "Each contender at the faster of eager and compiled."
    return {
        "speedup": Section("Speedup", text, [ranking, summary]),
        "shapes": Section("By case", shapes, [by_case]),
        "tradeoff": Section("What the speed costs", chosen, [costs]),
    }


def timings(result: Result, frame: pd.DataFrame) -> Section:
    timed, ratios = _with_rivals(result, frame.dropna(subset="median_us"))
    work = timed.reindex(columns=["floor_us", "tflops"]).astype(float)
    work = work.where(work > 0)  # a study may count no work
    timed = timed.assign(
        **work,
        share=work.floor_us / timed.median_us,
        impl=timed.impl.astype(object).fillna("") + [" (emulated)" * one for one in timed.emulated],
    )
    columns: list[Spec] = ["contender", "case", "mode", "median_us"]
    columns += [("floor_us", "Floor µs", ",.1f")]
    columns += [("share", "Share of floor", "percent"), ("tflops", "TFLOP/s"), *ratios]
    columns += [("call_bytes", "Memory of a call", "size"), "error", "gradient_error"]
    flagged = Counter(flag for row in result.rows if row.samples_us for flag in row.flags)
    text = (
        "The floor is the time that the arithmetic or the bytes alone would take at this device's "
        "measured ceilings; its share is the floor over the median. Click a heading to sort. "
    ) + " ".join(f"{count(rows, 'row')} flagged: {flag}." for flag, rows in flagged.items())
    return Section("Every timing", text, [table(timed, *columns, "impl", "worker", "flags")])
