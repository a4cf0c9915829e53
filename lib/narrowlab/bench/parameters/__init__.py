"""Typed parameters that behave under plain papermill."""

from narrowlab.bench.parameters.common import Flag, ParameterError, Parameters, Positive, Seconds
from narrowlab.bench.parameters.formats import WithFormats

__all__ = ["Flag", "ParameterError", "Parameters", "Positive", "Seconds", "WithFormats"]
