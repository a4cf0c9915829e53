"""A limit on size: bits a converted weight, or bytes of the whole model."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from narrowlab.bench.parameters import parsing
from narrowlab.results.layerwise import BITS, BYTES

UNITS = {unit.lower(): unit for unit in (BITS, *BYTES)} | {"bit": BITS, "bpw": BITS}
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

    def allowance(self, extent: Extent) -> int:
        """The bytes that the convertible layers may take together."""
        if self.unit == BITS:
            return math.floor(self.amount * extent.weights / 8)
        return round(self.amount * BYTES[self.unit]) - extent.other_bytes

    def why_unmet(self, least_bytes: int, extent: Extent) -> str | None:
        """If those layers take at least `least_bytes`. The figures are rounded up, to be met."""
        if least_bytes <= self.allowance(extent):
            return None
        bits = math.ceil(800 * least_bytes / extent.weights) / 100
        megabytes = math.ceil((least_bytes + extent.other_bytes) / 1e4) / 100
        return (
            f"{self} cannot be met; the smallest with these formats is {bits} bits a converted "
            f"weight, or {megabytes} MB for the whole model"
        )


def budgets(value: Any) -> list[Budget]:
    """Reads `4.5`, `4.5 bits`, `180MB`, `1.2 GiB` or `180000000`, and lists of them."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if re.search(r"(?<![\d.])\d+,(\d{3}|\d+\s*[kmg])", text, re.IGNORECASE):
        raise ValueError(f"commas separate budgets, so {value!r} is unclear; write 1.5GB or 1500MB")
    text = re.sub(r"\s*(per |a |/)weight", "", text.lower())
    joined = re.sub(r"(?<=\d)\s+(?=[a-z])", "", text)
    return list(dict.fromkeys(map(_budget, parsing.items(joined))))


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?)([a-z]*)", text)
    if not match or match[2] not in ("", *UNITS):
        raise ValueError(f"{text!r} is not a budget such as 4.5 bits or 180 MB")
    amount = float(match[1])
    if not match[2] and MOST_BITS < amount < LEAST_BYTES:
        raise ValueError(f"{text} needs a unit, as in {text}MB")
    return Budget(amount, UNITS.get(match[2]) or (BITS if amount <= MOST_BITS else "bytes"))
