"""From what a person types after `-p` to the value that they meant."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from narrowlab.results.wording import suggest

YES, NO = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")


def whole(least: int, most: float = math.inf) -> Callable[[Any], int]:
    """Reads `4096`, `4k`, `4_096` or `4e3`."""

    def parse(value: Any) -> int:
        text = str(value).strip().lower()
        try:
            number = float(text.removesuffix("k")) * (1024 if text.endswith("k") else 1)
        except ValueError:
            number = float("nan")
        if not number.is_integer():
            raise ValueError(f"{value!r} is not a whole number such as 4096 or 4k")
        if number < least:
            raise ValueError(f"{value} is too small; the nearest valid value is {least}")
        if number > most:
            raise ValueError(f"{value} is too large; the nearest valid value is {most}")
        exact = isinstance(value, numbers.Integral) or text.isdigit()
        return int(value) if exact else int(number)

    return parse


def seconds(value: Any) -> float:
    """Reads `90`, `90s` or `1.5m`."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*(s|m|min|)", str(value).strip().lower())
    if not match or not 0 < float(match[1]) < 1e6:
        raise ValueError(f"{value!r} is not a positive number of seconds such as 120")
    return float(match[1]) * (60 if match[2].startswith("m") else 1)


def flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in YES + NO:
        raise ValueError(f"{value!r} is neither true nor false; {suggest(text, ['true', 'false'])}")
    return text in YES


def choice(*choices: str, **aliases: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        text = str(value).strip().lower().removeprefix("torch.")
        if aliases.get(text, text) not in choices:
            raise ValueError(f"{value!r} is unknown; {suggest(text, choices)}")
        return aliases.get(text, text)

    return parse


def items(value: Any) -> list[Any]:
    """Reads a list, a single value, or text such as `1,8,512`, `[1, 8]` or `1 8`."""
    if isinstance(value, str):
        listed: list[Any] = re.findall(r"[^\s,;\[\]()'\"]+", value)
    else:
        listed = list(value) if isinstance(value, Iterable) else [value]
    if not listed:
        raise ValueError("it is empty; give at least one value")
    return listed


def sizes(value: Any) -> list[int]:
    listed = items(value)
    if padded := [item for item in listed[1:] if re.fullmatch(r"0\d\d", str(item))]:
        raise ValueError(
            f"commas separate values, so {value!r} would hold {padded[0]}; write 4096, not 4,096"
        )
    return list(dict.fromkeys(map(whole(1), listed)))


def shapes(value: Any, sets: Collection[str]) -> list[str | tuple[int, ...]]:
    """Names of `sets`, pairs and triples, from `dit`, `3072x12288`, `1×64→64` or lists."""
    text = re.sub(r"(?<=[\dk])\s*(?:[x×*→]|->)\s*(?=\d)", "x", str(value).lower())
    text = re.sub(r"[\[(]([\d\s,k]+)[\])]", lambda sizes: "x".join(items(sizes[1])), text)
    found: list[str | tuple[int, ...]] = []
    for item in items(text):
        if item[0].isalpha():
            if item not in sets:
                raise ValueError(f"there is no set {item!r}; {suggest(item, sets)}")
            found.append(item)
        elif item.count("x") in (1, 2):
            found.append(tuple(map(whole(1), item.split("x"))))
        else:
            raise ValueError(f"{item!r} is not K×N, such as 3072x12288, or three sizes")
    return found
