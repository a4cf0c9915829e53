"""Starting a run from the finished rows of an interrupted one, which is left as it is."""

from pathlib import Path
from typing import Any

from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.results import store
from narrowlab.results.comparison import differences
from narrowlab.results.schema import Result
from narrowlab.results.wording import count

WITHOUT_EFFECT = ("timeout", "isolate", "strict")  # on what a finished row holds
STUDY = "the study's function"  # among a result's definitions
AFRESH = "set resume = None to start afresh"


class Unlike(ParameterError):
    """This machine would not measure what the earlier run's did."""


def carry_over(source: Path, result: Result, cases: list[CaseSpec]) -> None:
    """Of a case that is unfinished, timed rows are left out: all must take turns again."""
    try:
        earlier = store.read(source)
    except (OSError, ValueError) as error:
        raise ParameterError(f"resume: {error}") from None
    if earlier.study != result.study:
        raise ParameterError(f"resume: that is a run of {earlier.study}, not of {result.study}")
    for name, old, new in differences(_settings(earlier), _settings(result)):
        raise ParameterError(
            f"resume: that run has {name}={old}, and this one {new}; give it the same parameters"
        )
    if result.definitions and not earlier.definitions:
        raise ParameterError(
            f"resume: that run is from a release that measured otherwise; {AFRESH}"
        )
    for name, _, _ in differences(earlier.definitions, result.definitions):
        raise ParameterError(f"resume: {name} is not what that run measured; {AFRESH}")
    found = {row.key: row for row in earlier.rows if set(row.artifacts) <= earlier.files.keys()}
    places = {key: at for at, key in enumerate(found)}
    for case in cases:
        keys = case.blank_rows()
        rows = [
            found[key] for key in sorted(filter(found.__contains__, keys), key=places.__getitem__)
        ]
        result.rows += [row for row in rows if len(rows) == len(keys) or not row.samples_us]
    if result.rows:
        result.files = {name: earlier.files[name] for row in result.rows for name in row.artifacts}
        kept = f"{count(len(result.rows), 'row')} from an interrupted run"
        print(f"Resuming: {kept}, {source}")
        result.environment = earlier.environment | {"resumed": kept}


def unlike(known: dict[str, Any], facts: dict[str, Any], device: str) -> str | None:
    """The first way in which a machine with these `facts` would measure otherwise."""
    names = ["device", "capability", "versions", *["threads"] * (device == "cpu")]
    ours, theirs = (
        {name: one.get(name) for name in names if name in known} for one in (known, facts)
    )
    found = (f"{name} {old}, and this one {new}" for name, old, new in differences(ours, theirs))
    return next(found, None)


def _settings(result: Result) -> dict[str, Any]:
    """A GPU may go on with the run of another of its model."""
    kind = str(result.parameters.get("device")).partition(":")[0]
    return result.parameters | dict.fromkeys(WITHOUT_EFFECT) | {"device": kind}
