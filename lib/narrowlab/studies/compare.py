"""What changed between two runs? This reads stored results, and imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narrowlab.cells import given_in
from narrowlab.results import catalogue, comparison, store
from narrowlab.results.schema import Result
from narrowlab.results.wording import suggest
from narrowlab.views.compare import draw
from narrowlab.views.report import Report

__all__ = ["run"]

PARAMETERS = ("before", "after", "threshold", "out")


def run(namespace: Mapping[str, Any]) -> Report:
    """Compare the runs that a notebook's `globals()` name, and leave `report.html` in `out`."""
    given = given_in(namespace, PARAMETERS)
    for name in given.keys() - PARAMETERS:
        raise ValueError(f"there is no parameter {name!r}; {suggest(name, PARAMETERS)}")
    threshold = comparison.parse_threshold(given.get("threshold", comparison.THRESHOLD))
    before, after, out = (_path(given.get(name)) for name in ("before", "after", "out"))
    store.check_free(out := out or store.fresh_name("compare"))
    after = after or _newest("after", before)
    before = before or _newest("before", after)
    report = draw(comparison.compare(store.read(before), store.read(after), threshold))
    report.save(out / store.REPORT_FILE)
    print(f"Earlier: {before}\nLater: {after}\nReport: {report.path}")
    return report


def _path(value: Any) -> Path | None:
    return None if value in (None, "") else Path(str(value)).expanduser()


def _newest(parameter: str, other: Path | None) -> Path:
    """The newest run of the same study as `other`; for `before`, the newest that precedes it."""
    root, study = store.reports_root(), other and store.read(other).study
    runs = catalogue.runs(root)
    folders = [
        folder.resolve()
        for folder, result in runs.items()
        if isinstance(result, Result) and study in (None, result.study)
    ]
    if other and (taken := store.result_path(other).parent.resolve()) in folders:
        at = folders.index(taken)
        folders = folders[at + 1 :] if parameter == "before" else folders[:at]
    if not folders:
        which = f"{'earlier' if parameter == 'before' else 'later'} run of {study}"
        raise ValueError(f"{parameter}: {root} has no {which if study else 'run'}; name a run")
    return folders[0]
