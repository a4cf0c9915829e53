"""One runner checks, times and records the cases of every study."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from narrowlab.bench.environment import now
from narrowlab.bench.parameters import ParameterError, Parameters
from narrowlab.bench.runner.cases import CaseSpec, Checked, Entry, Skipped, Stopwatch, Wrong
from narrowlab.bench.runner.jobs import Measure, Survey
from narrowlab.bench.runner.resume import Unlike, carry_over
from narrowlab.bench.runner.sweep import Sweep
from narrowlab.results import store
from narrowlab.results.atomic import CannotWrite
from narrowlab.results.schema import Result, Row
from narrowlab.results.signals import interruptible
from narrowlab.results.wording import count
from narrowlab.views.report import Report, draw, write_unfinished

__all__ = ["Checked", "Entry", "Skipped", "Stopwatch", "Wrong", "preview", "run_study"]


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # IPython shows this instead of our call stack


class Stopped(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def run_study(result: Result, parameters: Parameters, cases: list[CaseSpec]) -> Report:
    """Leave `result.json` and `report.html` in a folder of their own, also when interrupted."""
    if parameters.replay:
        return keep(replayed(result.study, parameters.replay), parameters.out)
    if parameters.resume:
        carry_over(parameters.resume, result, cases)
    folder = store.start(result, parameters.out)
    way_on = f"To go on from there, run it again with resume = {str(folder)!r}"
    way_on += ", and another out" * bool(parameters.out)
    try:
        with interruptible():
            print(f"Folder: {folder}", flush=True)
            write_unfinished(result, folder)
            Sweep(result, parameters, folder).run(cases)
    except Unlike:
        store.discard(result, folder)
        raise
    except BaseException as error:
        with suppress(OSError):  # what stopped the run matters more
            draw(result).publish(folder)
        rows = count(len(result.rows), "row")
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted(f"Interrupted after {rows}. {way_on}") from None
        if isinstance(error, CannotWrite):
            raise Stopped(f"Stopped after {rows}: {error}. {way_on}") from None
        error.add_note(way_on)
        raise
    (report := draw(result)).publish(folder)
    if result.faults and not result.select():
        first = result.faults[0]
        raise Stopped(
            f"no row was measured; {first.contender} is marked {first.status}: {first.reason}"
        )
    return report


def preview(result: Result, parameters: Parameters, cases: list[CaseSpec]) -> Report:
    result.environment = _survey(parameters.torch_device, parameters.torch_dtype) | {"date": now()}
    messages: list[Any] = []
    for case in cases:
        Measure(case, result.environment["ceilings"], set())(messages.append)
    result.rows, result.complete = [one for one in messages if isinstance(one, Row)], True
    return draw(result)


@cache
def _survey(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    # Importing torchao logs deprecations here, which would stand above the controls.
    logger = logging.getLogger("torch.utils._pytree")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        Survey(device, dtype)(facts.update)
    finally:
        logger.disabled = was_disabled
    return facts


def replayed(study: str, run: Path) -> Result:
    try:
        result = store.read(run)
    except (OSError, ValueError) as error:
        raise ParameterError(f"replay: {error}") from None
    if result.study != study:
        raise ParameterError(f"replay: that is a run of {result.study}; open {result.study}.ipynb")
    return result


def keep(result: Result, out: Path | None) -> Report:
    """Leave a finished result and its report in a folder of their own."""
    report = draw(result)
    report.publish(store.start(report.result, out))
    return report
