"""The report of the image study."""

from narrowlab.results.schema import Result
from narrowlab.views import common
from narrowlab.views.images import quality, speed
from narrowlab.views.sections import Section

QUESTION = "Does the picture survive?"


def finding(result: Result) -> str:
    if result.parameters.get("weights") == "random":
        caveat = "This Z-Image has random weights, so no image is shown or judged."
        return f"{speed.finding(result)} {caveat}"
    return f"{quality.finding(result)} {speed.finding(result)}"


def sections(result: Result) -> dict[str, Section]:
    return {
        "pictures": quality.pictures(result),
        "quality": quality.metrics(result),
        "speed": speed.times(result),
        "memory": speed.memory(result),
        "fusion": speed.fusion(result),
        "skipped": common.not_measured(result),
        "timings": common.timings(result),
    }
