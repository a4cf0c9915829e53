"""A contender's images are kept as one PNG, a contact sheet."""

import math


def grid(count: int) -> tuple[int, int]:
    """The columns and rows of a sheet of `count` images."""
    columns = math.ceil(math.sqrt(count))
    return columns, math.ceil(count / columns)
