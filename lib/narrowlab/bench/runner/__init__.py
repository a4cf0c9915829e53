"""One runner checks, times and records the cases of every study."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

import torch

from narrowlab.bench.environment import now
from narrowlab.bench.parameters import ParameterError, Parameters
from narrowlab.bench.runner.cases import CaseSpec, Checked, Entry, Skipped, Stopwatch, Wrong
from narrowlab.bench.runner.jobs import Measure, Survey
from narrowlab.bench.runner.resume import carry_over
from narrowlab.bench.runner.sweep import Sweep
from narrowlab.results import store
from narrowlab.results.schema import Result, Row
from narrowlab.results.wording import count
from narrowlab.views.report import Report, draw

__all__ = ["Checked", "Entry", "Skipped", "Stopwatch", "Wrong", "preview", "run_study"]


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # IPython shows this instead of our call stack


def run_study(result: Result, parameters: Parameters, cases: list[CaseSpec]) -> Report:
    """Leave `result.json` and `report.html` in a folder of their own, also when interrupted."""
    if parameters.replay:
        return keep(replayed(result.study, parameters.replay), parameters.out)
    if parameters.resume:
        carry_over(parameters.resume, result, cases)
    folder = store.claim(result.study, parameters.out)
    way_on = f"To go on from there, run it again with resume = {str(folder)!r}"
    way_on += ", and another out" * bool(parameters.out)
    try:
        Sweep(result, parameters, folder).run(cases)
    except KeyboardInterrupt:
        raise Interrupted(f"Interrupted after {count(len(result.rows), 'row')}. {way_on}") from None
    except Exception as error:
        error.add_note(way_on)
        raise
    finally:
        (report := draw(result)).publish(folder)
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
    report, folder = draw(result), store.claim(result.study, out)
    store.write(report.result, folder)
    report.publish(folder)
    return report
