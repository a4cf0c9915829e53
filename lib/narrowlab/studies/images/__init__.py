"""Does the picture survive?"""

from functools import partial

from narrowlab.bench.extras import require
from narrowlab.bench.pipelines.parameters import Parameters
from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.formats.libraries import Library
from narrowlab.results.schema import CONTROL, FUSED, UNRELATED, Labels
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]

PASSES = ("step", "image")


def run(parameters: Parameters) -> Report:
    if parameters.replay:
        return run_study("images", parameters, [])
    require("images")
    from narrowlab.bench.pipelines.preflight import prepare
    from narrowlab.studies.images.bench import Bench

    setup = prepare(parameters)
    parameters = setup.parameters
    labels: Labels = {"model": parameters.stored()["model"], "weights": parameters.weights}
    entries = _entries(parameters, parameters.fuse and setup.fusable)
    return run_study(
        "images", parameters, [Case(labels, parameters, entries, partial(Bench, setup))]
    )


def _entries(parameters: Parameters, fuse: bool) -> list[Entry]:
    """Each is compiled as it would ship: ours fused, the baseline and the peers as they are."""
    eager, to_compile = [], []
    for name, format in parameters.contenders.items():
        is_fused = fuse and not isinstance(format, Library)
        eager += [name, name + FUSED] if is_fused else [name]
        to_compile.append(name + FUSED if is_fused and format else name)
    entries = [Entry(name, {"compiled": False}, passes=PASSES) for name in (*eager, CONTROL)]
    if parameters.compile:
        entries += [Entry(name, {"compiled": True}, passes=PASSES) for name in to_compile]
    if not parameters.is_random:
        quality: Labels = {"pass": "quality", "compiled": False}
        entries += [Entry(name, quality, timed=False) for name in (*eager, UNRELATED)]
    return entries
