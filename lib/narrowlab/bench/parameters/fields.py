"""Types for parameters, each of which reads what a person would type."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from narrowlab.bench.parameters import parsing
from narrowlab.bench.shapes import NAMES

OUTLIER_GAIN = 30


def read_shapes(value: Any) -> list[str | tuple[int, ...]]:
    return parsing.shapes(value, NAMES)


def _gain(value: Any) -> int:
    """How many times larger the outlier channels are; true is the usual 30, and false is none."""
    is_flag = str(value).strip().lower() in parsing.YES + parsing.NO
    return OUTLIER_GAIN * parsing.flag(value) if is_flag else parsing.whole(0)(value)


def one(parse: Callable[[Any], Any]) -> Any:
    """The type of what `parse` reads."""
    return Annotated[Any, BeforeValidator(parse)]


def many(parse: Callable[[Any], Any]) -> Any:
    """The type of a list of what `parse` reads."""
    read = BeforeValidator(lambda value: list(dict.fromkeys(map(parse, parsing.items(value)))))
    return Annotated[list[Any], read]


Positive = Annotated[int, BeforeValidator(parsing.whole(1))]
Count = Annotated[int, BeforeValidator(parsing.whole(0))]
Flag = Annotated[bool, BeforeValidator(parsing.flag)]
Seconds = Annotated[float, BeforeValidator(parsing.seconds)]
Folder = Annotated[Path | None, BeforeValidator(lambda value: Path(str(value)).expanduser())]
Sizes = Annotated[list[int] | None, BeforeValidator(parsing.sizes)]
Shapes = Annotated[list[str | tuple[int, ...]] | None, BeforeValidator(read_shapes)]
Gain = Annotated[int, BeforeValidator(_gain)]
