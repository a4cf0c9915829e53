"""What does a format save, and how far does it drift?"""

from collections.abc import Iterator
from functools import partial

from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.results.schema import CONTROL, Labels
from narrowlab.studies.vram_drift.one_layer import OneLayer
from narrowlab.studies.vram_drift.parameters import Parameters
from narrowlab.studies.vram_drift.whole_stack import WholeStack
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]


def run(parameters: Parameters) -> Report:
    return run_study("vram_drift", parameters, [*_layer_cases(parameters), _stack_case(parameters)])


def _layer_cases(parameters: Parameters) -> Iterator[Case]:
    tokens, dim = parameters.tokens, parameters.dim
    # At the default sizes these are the `dit` shapes of the micro study.
    problems = [(tokens, dim, dim), (tokens, dim, 4 * dim), (tokens, 4 * dim, dim)]
    problems += [(tokens // 4, dim, 4 * dim)] if tokens >= 4 else []
    mode: Labels = {"pass": "inference", "compiled": False}
    entries = [Entry(name, mode, timed=False) for name in parameters.contenders]
    for kind, outliers in parameters.inputs.items():
        for m, k, n in problems:
            labels: Labels = {"model": "layer", "M": m, "K": k, "N": n, "inputs": kind}
            yield Case(
                labels, parameters, entries, partial(OneLayer, parameters, m, k, n, outliers)
            )


def _stack_case(parameters: Parameters) -> Case:
    entries = [
        Entry(name, {"pass": kind, "compiled": is_compiled}, timed=kind != "checkpointed")
        for name in parameters.contenders
        for is_compiled in [False, True][: 1 + parameters.compile]
        for kind in ("inference", "training", "checkpointed")
    ]
    entries.append(Entry(CONTROL, entries[0].mode))
    labels: Labels = {"model": "stack"}
    labels |= {"blocks": parameters.blocks, "tokens": parameters.tokens, "dim": parameters.dim}
    return Case(labels, parameters, entries, partial(WholeStack, parameters))
