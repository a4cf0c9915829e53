"""Phrases that error messages and reports share."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


def suggest(word: str, choices: Iterable[str]) -> str:
    """A question naming the choice nearest to `word`, or else the list of choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean {by_lower[near[0]]!r}?"
    return f"the choices are {', '.join(by_lower.values())}"


def few(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def describe(error: BaseException) -> str:
    """An exception on one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def first_problem(error: ValidationError) -> str:
    """Where a file first fails its schema, and how."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}"
