"""Typed parameters that behave under plain papermill."""

from narrowlab.studies.parameters.common import Flag, ParameterError, Parameters, Positive, Seconds
from narrowlab.studies.parameters.formats import WithFormats

__all__ = ["Flag", "ParameterError", "Parameters", "Positive", "Seconds", "WithFormats"]
