"""What does fusing the producer save?"""

from functools import partial

from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.results.schema import CONTROL, Labels
from narrowlab.studies.adaln.bench import Bench
from narrowlab.studies.adaln.parameters import LAYERS, Parameters, Problem
from narrowlab.views.adaln import CAST, CHAIN, FUSED, RAW
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]

EAGER: Labels = {"compiled": False}


def run(parameters: Parameters) -> Report:
    return run_study("adaln", parameters, [_case(parameters, one) for one in parameters.problems])


def _case(parameters: Parameters, problem: Problem) -> Case:
    entries = [Entry(FUSED, EAGER), Entry(CHAIN, EAGER)]
    if parameters.compile:
        entries.append(Entry(CHAIN, {"compiled": True}))
    if problem.producer not in LAYERS:
        entries += [
            Entry(RAW, EAGER),
            *(Entry(name, EAGER, every_clock=False) for name in (CAST, CONTROL)),
        ]
    return Case(problem._asdict(), parameters, entries, partial(Bench, parameters, problem))
