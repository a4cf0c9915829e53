"""The parameters of a study that compares formats."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from narrowlab.bench.parameters import parsing
from narrowlab.bench.parameters.common import Parameters
from narrowlab.formats.registry import BF16, AnyFormat, resolve
from narrowlab.results.schema import BASELINES, CONTROL, UNRELATED


def _formats(value: Any) -> list[AnyFormat]:
    """The contenders beside the baseline, which always runs."""
    formats: dict[str, AnyFormat] = {}
    sources: dict[str, Any] = {}
    for item in parsing.items(value):
        if isinstance(item, str) and item.lower() in BASELINES.values():
            continue
        format = resolve(item)
        reserved = format.name in (CONTROL, UNRELATED, *BASELINES.values())
        taken = reserved and format is not BF16
        source = getattr(format, "definition", format)
        if taken or sources.setdefault(format.name, source) != source:
            raise ValueError(f"the name {format.name!r} is taken; give each format its own")
        formats[format.name] = format
    return [format for format in formats.values() if format is not BF16]


Formats = Annotated[
    list[Any],
    BeforeValidator(_formats),
    PlainSerializer(lambda formats: [format.name for format in formats]),
]


class WithFormats(Parameters):
    formats: Formats

    @property
    def contenders(self) -> dict[str, AnyFormat | None]:
        """By name. None is the unquantized layer."""
        return {self.baseline: None} | {format.name: format for format in self.formats}
