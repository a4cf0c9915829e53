"""What notebooks copied from a release import. Each module runs the cells of today's notebook."""

from collections.abc import Callable
from typing import Any

from narrowlab import cells
from narrowlab.views import Report


def load(notebook: str, names: dict[str, Any]) -> tuple[Any, Callable[[Any], Report]]:
    """Define the notebook's experiment among `names`, and give its `Parameters` and its `run`."""
    names["__path__"] = []  # it was a package, and `moved.py` knows where its modules went
    measure = cells.execute(notebook, "experiment", names)["run"]

    def run(parameters: Any) -> Report:
        report = measure(parameters)
        scope = names | {"report": report, "parameters": parameters}
        cells.execute(notebook, "afterwards", cells.execute(notebook, "report", scope))
        return report

    return names["Parameters"], run
