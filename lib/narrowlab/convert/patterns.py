"""Choosing layers by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

Patterns = str | Iterable[str] | None


def as_list(patterns: Patterns, argument: str) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes layer names or glob patterns, not {pattern!r}")
    return listed


def matches(pattern: str, name: str) -> bool:
    """Whether the glob `pattern` matches a run of whole components in the dotted `name`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def best_match(patterns: Iterable[str], names: list[str]) -> str | None:
    """The most specific pattern that matches any of a layer's names; the first among equals."""
    matching = [pattern for pattern in patterns if any(matches(pattern, name) for name in names)]
    return max(matching, key=lambda pattern: len(pattern.replace("*", "")), default=None)
