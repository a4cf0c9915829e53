"""The contenders of an image run, in their order and their colours."""

from narrowlab.results.schema import CONTROL, FUSED, UNRELATED, Result, Row
from narrowlab.views.palette import colour


def rows_of(result: Result, kind: str) -> list[Row]:
    """The rows of one pass, each format's variants together."""
    names = result.contenders
    rows = [row for row in result.select(mode={"pass": kind}) if row.contender != CONTROL]

    def place(row: Row) -> tuple[int, str, bool]:
        format = row.contender.removesuffix(FUSED)
        index = names.index(format if format in names else row.contender)
        return index, row.contender, bool(row.mode["compiled"])

    return sorted(rows, key=place)


def label(row: Row) -> str:
    return row.contender + ", compiled" * bool(row.mode["compiled"])


def shade(result: Result, row: Row) -> str:
    is_unrelated = row.contender == UNRELATED
    return colour(result.baseline if is_unrelated else row.contender.removesuffix(FUSED))


def is_format(result: Result, row: Row) -> bool:
    return row.contender.removesuffix(FUSED) not in (result.baseline, UNRELATED)
