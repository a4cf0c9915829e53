"""A limit on bits a converted weight, on bytes of the whole model, or on its layers' time."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowlab.bench.parameters import parsing
from narrowlab.results.layerwise import BITS, BYTES, MICROSECONDS

UNITS = {unit.lower(): unit for unit in (BITS, *BYTES, *MICROSECONDS)} | {"bit": BITS, "bpw": BITS}
MOST_BITS, LEAST_BYTES = 32, 10_000  # between these, a bare number could mean anything


class Extent(NamedTuple):
    """What a budget is spread over."""

    weights: int  # in the layers that can be converted
    other_bytes: int  # of everything else in the model


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:.15g} {self.unit}"

    @property
    def is_time(self) -> bool:
        return self.unit in MICROSECONDS

    def allowance(self, extent: Extent) -> int:
        """The bytes, or nanoseconds, that the convertible layers may take together."""
        if self.is_time:
            return round(1e3 * self.amount * MICROSECONDS[self.unit])
        if self.unit == BITS:
            return math.floor(self.amount * extent.weights / 8)
        return round(self.amount * BYTES[self.unit]) - extent.other_bytes

    def why_unmet(self, least_bytes: int, extent: Extent) -> str | None:
        """If those layers take at least `least_bytes`, or nanoseconds. Figures are rounded up."""
        if least_bytes <= self.allowance(extent):
            return None
        if self.is_time:
            time = f"{math.ceil(least_bytes / 1e3) / 1e3} ms"
            return f"{self} cannot be met; with these formats the layers take at least {time}"
        bits = math.ceil(800 * least_bytes / extent.weights) / 100
        megabytes = math.ceil((least_bytes + extent.other_bytes) / 1e4) / 100
        return (
            f"{self} cannot be met; the smallest with these formats is {bits} bits a converted "
            f"weight, or {megabytes} MB for the whole model"
        )


def budgets(value: Any) -> list[Budget]:
    """Reads `4.5`, `4.5 bits`, `180MB`, `1.2 GiB`, `180000000` or `5 ms`, and lists of them."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if re.search(r"(?<![\d.])\d+,(\d{3}|\d+\s*[kmgusµμ])", text, re.IGNORECASE):
        raise ValueError(f"commas separate budgets, so {value!r} is unclear; write 1.5GB or 1500MB")
    text = re.sub(r"\s*(per |a |/)weight", "", re.sub("[µμ]", "u", text.lower()))
    joined = re.sub(r"(?<=\d)\s+(?=[a-z])", "", text)
    return list(dict.fromkeys(map(_budget, parsing.items(joined))))


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?)([a-z]*)", text)
    if not match or match[2] not in ("", *UNITS):
        raise ValueError(f"{text!r} is not a budget such as 4.5 bits, 180 MB or 5 ms")
    amount = float(match[1])
    if not match[2] and MOST_BITS < amount < LEAST_BYTES:
        raise ValueError(f"{text} needs a unit, as in {text}MB")
    return Budget(amount, UNITS.get(match[2]) or (BITS if amount <= MOST_BITS else "bytes"))
