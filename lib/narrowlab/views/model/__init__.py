"""The report of the model study."""

from narrowlab.results.schema import Result
from narrowlab.views import common
from narrowlab.views.model import layers, whole
from narrowlab.views.sections import Section

QUESTION = "Which format for my model?"

finding = whole.finding


def sections(result: Result) -> dict[str, Section]:
    return {
        "quality": whole.quality(result),
        "pictures": whole.pictures(result),
        "recipes": layers.recipes(result),
        "sensitivity": layers.sensitivity(result),
        "time": layers.time(result),
        "skipped": common.not_measured(result),
        "timings": common.timings(result),
    }
