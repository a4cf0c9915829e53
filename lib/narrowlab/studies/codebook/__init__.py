"""Is packed faster than unpacked?"""

import os
from functools import partial

import torch

from narrowlab.bench import state
from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.formats.registry import OURS
from narrowlab.results.schema import BASELINES, CONTROL, Labels
from narrowlab.studies.codebook.bench import Bench, forget
from narrowlab.studies.codebook.parameters import Parameters
from narrowlab.studies.codebook.rates import Rates
from narrowlab.views.codebook import DECODING, PACKED, WEIGHTS
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]

EAGER: Labels = {"pass": "inference", "compiled": False}


def run(parameters: Parameters) -> Report:
    shape: Labels = {"K": parameters.in_features, "N": parameters.out_features}
    cases = [
        Case(
            {"bits": bits, "rows": m} | shape,
            parameters,
            _entries(parameters),
            partial(Bench, parameters, bits, m),
        )
        for bits in parameters.bits
        for m in parameters.rows
    ]
    formats = [Entry(format.name, WEIGHTS, timed=False) for format in OURS]
    cases.append(Case(shape, parameters, formats, partial(Rates, parameters)))
    try:
        with state.preserved(torch.device("cpu")):
            if threads := parameters.threads:  # here, and in a worker
                torch.set_num_threads(threads)
                counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
                os.environ.update(counts, MKL_DYNAMIC="false")
            return run_study("codebook", parameters, cases)
    finally:
        forget()


def _entries(parameters: Parameters) -> list[Entry]:
    base = BASELINES[parameters.dtype]
    # Which dense type is faster on a CPU depends on the rows, and on the CPU.
    dense = [name for name in ("fp32", "bf16") if parameters.device == "cpu" and name != base]
    # The wall clock is there to compare what an eager call costs the host.
    entries = [Entry(base, EAGER), Entry(PACKED, EAGER)]
    entries += [Entry(name, EAGER, every_clock=False) for name in (DECODING, *dense, CONTROL)]
    if parameters.compile:
        entries += [Entry(name, EAGER | {"compiled": True}) for name in (base, PACKED)]
    return entries
