"""Typed parameters that behave under plain papermill."""

from narrowlab.bench.parameters.common import ParameterError, Parameters
from narrowlab.bench.parameters.fields import Flag, Positive, Seconds
from narrowlab.bench.parameters.formats import WithFormats
from narrowlab.bench.parameters.layers import WithLayers

__all__ = [
    "Flag", "ParameterError", "Parameters", "Positive", "Seconds", "WithFormats", "WithLayers",
]  # fmt: skip
