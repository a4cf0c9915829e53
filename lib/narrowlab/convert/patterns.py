"""Choosing layers by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby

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


class PatternIndex:
    """Patterns, filed by the plain text that a name must hold, so that few are tried on each."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.places = {pattern: at for at, pattern in enumerate(dict.fromkeys(patterns))}
        runs = {pattern: _plain_runs(pattern) for pattern in self.places}
        shared = Counter(run for listed in runs.values() for run in listed)
        self.by_run: dict[str | None, list[str]] = defaultdict(list)
        for pattern, listed in runs.items():
            self.by_run[min(listed, key=shared.__getitem__, default=None)].append(pattern)

    def best(self, names: list[str]) -> str | None:
        candidates = {pattern for name in names for pattern in self._candidates(name)}
        return best_match(sorted(candidates, key=self.places.__getitem__), names)

    def idle(self, names: Iterable[str]) -> list[str]:
        """Those that match none of `names`."""
        left = dict.fromkeys(self.places)
        for name in names:
            for pattern in self._candidates(name) if left else ():
                if pattern in left and matches(pattern, name):
                    del left[pattern]
        return list(left)

    def _candidates(self, name: str) -> Iterator[str]:
        yield from self.by_run.get(None, ())
        parts = name.split(".") if self.by_run.keys() != {None} else []
        for end in range(1, len(parts) + 1):
            for start in range(end):
                yield from self.by_run.get(".".join(parts[start:end]), ())


def _plain_runs(pattern: str) -> list[str]:
    """Its longest runs of whole components that have no wildcard."""
    parts = re.sub(r"(?s)\[.*\]|\?", "*", pattern).split(".")
    return [".".join(run) for is_wild, run in groupby(parts, lambda one: "*" in one) if not is_wild]
