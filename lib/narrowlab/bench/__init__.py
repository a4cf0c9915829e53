"""The public way to measure. docs/studies.md is its guide."""

from narrowlab.bench import shapes
from narrowlab.bench.case import Case
from narrowlab.bench.error import offset_in, relative_error
from narrowlab.bench.parameters import (
    ParameterError,
    Parameters,
    WithFormats,
    WithLayers,
    fields,
    parsing,
)
from narrowlab.bench.runner import Checked, Entry, Skipped, Stopwatch, Wrong
from narrowlab.bench.studies import Study, study
from narrowlab.bench.timed import Timed, Warm
from narrowlab.results.schema import CONTROL
from narrowlab.views import load

__all__ = [
    "CONTROL", "Case", "Checked", "Entry", "ParameterError", "Parameters", "Skipped", "Stopwatch",
    "Study", "Timed", "Warm", "WithFormats", "WithLayers", "Wrong", "fields", "load", "offset_in",
    "parsing", "relative_error", "shapes", "study",
]  # fmt: skip
