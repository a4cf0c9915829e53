"""A contender's images are kept as one PNG, a contact sheet."""

import math
import re
import zlib


def grid(count: int) -> tuple[int, int]:
    """The columns and rows of a sheet of `count` images."""
    columns = math.ceil(math.sqrt(count))
    return columns, math.ceil(count / columns)


def file_name(contender: str) -> str:
    """A researcher's format can have any name, and two must not share a file."""
    if re.fullmatch(r"[a-z0-9_][a-z0-9_ ]{0,63}", contender):
        return contender.replace(" ", "-") + ".png"
    return f"format.{zlib.crc32(contender.encode()):08x}.png"
