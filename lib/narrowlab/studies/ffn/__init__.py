"""How fast can one to four tokens go?"""

from functools import partial

from narrowlab.bench.peers import PEERS
from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.results.qualification import AUTO, VARIANTS, verdicts
from narrowlab.results.schema import BASELINES, CONTROL, Labels
from narrowlab.results.wording import count, few
from narrowlab.studies.ffn.bench import Bench, forget
from narrowlab.studies.ffn.parameters import Parameters, Problem
from narrowlab.views.labels import case_label, main_mode
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]

EAGER: Labels = {"pass": "inference", "compiled": False}


def run(parameters: Parameters) -> Report:
    """With `strict`, raises if `auto` is rejected on any case, after the report is written."""
    cases = [
        _case(parameters, one, bits) for one in parameters.problems for bits in parameters.bits
    ]
    try:
        report = run_study("ffn", parameters, cases)
    finally:
        forget()
    judged = verdicts(report.result, main_mode(report.result))
    rejected = [f"{case_label(one.case)} ({one.reason})" for one in judged if one.reason]
    if parameters.strict and rejected:
        raise RuntimeError(
            f"strict: auto is rejected on {count(len(rejected), 'case')}: {few(rejected)}"
        )
    return report


def _case(parameters: Parameters, problem: Problem, bits: int) -> Case:
    base = BASELINES[parameters.dtype]
    peers = [name for name, peer in PEERS.items() if parameters.peers and peer.bits == bits]
    # The wall clock is there to compare what an eager call costs the host.
    entries = [Entry(base, EAGER), Entry(AUTO, EAGER)]
    entries += [Entry(name, EAGER, every_clock=False) for name in (*VARIANTS, *peers, CONTROL)]
    if parameters.compile:
        entries.append(Entry(base, EAGER | {"compiled": True}, every_clock=False))
    names = "KHN" if len(problem.widths) == 3 else "KN"
    labels: Labels = {"op": problem.op, "bits": bits, "M": problem.m}
    labels |= dict(zip(names, problem.widths, strict=True))
    return Case(labels, parameters, entries, partial(Bench, parameters, problem, bits))
