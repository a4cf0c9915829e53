"""The parameters of compare.ipynb. This reads stored results, and imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narrowlab.cells import given_in
from narrowlab.results import catalogue, comparison, store
from narrowlab.results.wording import suggest
from narrowlab.views.compare import draw
from narrowlab.views.report import Page

PARAMETERS = ("before", "after", "threshold", "out")


def run(namespace: Mapping[str, Any]) -> Page:
    """Compare the runs that a notebook's `globals()` name, and leave `report.html` in `out`."""
    given = given_in(namespace, PARAMETERS)
    for name in given.keys() - PARAMETERS:
        raise ValueError(f"there is no parameter {name!r}; {suggest(name, PARAMETERS)}")
    threshold = comparison.parse_threshold(given.pop("threshold", comparison.THRESHOLD))
    paths = {name: Path(str(value)).expanduser() for name, value in given.items() if value}
    store.check_free(out := paths.get("out") or store.fresh_name("compare"))
    before, after = catalogue.pair(paths.get("before"), paths.get("after"))
    report = draw(comparison.of_runs(before, after, threshold))
    print(f"Earlier: {before}\nLater: {after}")
    report.publish(out)
    return report
