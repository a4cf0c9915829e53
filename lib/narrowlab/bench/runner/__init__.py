"""One runner checks, times and records the cases of every study."""

from pathlib import Path

from narrowlab.bench.parameters import ParameterError, Parameters, WithFormats
from narrowlab.bench.runner.cases import Case, Checked, Entry, Skipped, Stopwatch, Workload, Wrong
from narrowlab.bench.runner.hosts import check_travels
from narrowlab.bench.runner.resume import carry_over
from narrowlab.bench.runner.sweep import Sweep
from narrowlab.results import store
from narrowlab.results.schema import Result
from narrowlab.views.report import Report, draw

__all__ = [
    "Case",
    "Checked",
    "Entry",
    "Skipped",
    "Stopwatch",
    "Workload",
    "Wrong",
    "keep",
    "replayed",
    "run_study",
]


def run_study(study: str, parameters: Parameters, cases: list[Case]) -> Report:
    """Leave `result.json` and `report.html` in a folder of their own, also when interrupted."""
    if parameters.replay:
        return keep(replayed(study, parameters.replay), parameters.out)
    if parameters.isolate and isinstance(parameters, WithFormats):
        check_travels(parameters.formats)
    stored = parameters.stored()
    result = Result(study=study, complete=False, parameters=stored, environment={}, rows=[])
    if parameters.resume:
        carry_over(parameters.resume, result, cases)
    folder = store.claim(study, parameters.out)
    try:
        Sweep(result, parameters, folder).run(cases)
    finally:
        report = _publish(result, folder)
    return report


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
    folder = store.claim(result.study, out)
    store.write(result, folder)
    return _publish(result, folder)


def _publish(result: Result, folder: Path) -> Report:
    report = draw(result)
    report.save(folder / store.REPORT_FILE)
    print(f"{'Report' if result.complete else 'INCOMPLETE report'}: {report.path}")
    if not result.complete:
        print(f"To go on from its finished rows, run it again with resume={folder}")
    return report
