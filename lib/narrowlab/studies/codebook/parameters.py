"""The parameters of codebook.ipynb."""

from typing import Annotated, Any, ClassVar, Self

import psutil
from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.parameters import Positive, parsing


def _bits(value: Any) -> list[int]:
    widths = parsing.sizes(value)
    if max(widths) > 8:
        raise ValueError(f"{max(widths)} is too large; the nearest valid value is 8")
    return widths


def _threads(value: Any) -> int:
    threads, cores = parsing.whole(1)(value), psutil.cpu_count()
    if threads > cores:
        raise ValueError(f"there are only {cores} processors; the nearest valid value is {cores}")
    return threads


class Parameters(parameters.Parameters):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "bits": "2 3 4 6",
            "rows": "1 8 512 4096",
            "in_features": 3072,
            "out_features": 3072,
            "compile": False,
            "warmup": 1,
            "iterations": 9,
        },
        "smoke": {
            "bits": "2 4",
            "rows": "1 8",
            "in_features": 512,
            "out_features": 512,
            "compile": False,
            "warmup": 1,
            "iterations": 5,
        },
    }

    bits: Annotated[list[int], BeforeValidator(_bits)]
    rows: Annotated[list[int], BeforeValidator(parsing.sizes)]
    in_features: Positive
    out_features: Positive
    bias: parameters.Flag = False
    threads: Annotated[int | None, BeforeValidator(_threads)] = None

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        if str(given.get("dtype") or "auto").strip().lower() != "auto":
            return super().resolve(**given)
        self = super().resolve(**given | {"dtype": None})
        return self.model_copy(update={"dtype": "float16"}) if self.device == "mps" else self

    def check_fit(self, memory_bytes: int) -> None:
        """A low estimate: weight and activations in fp32, and as each contender has them."""
        weights = 20 * self.in_features * self.out_features
        per_row = 12 * (self.in_features + self.out_features)
        if (needed := weights + max(self.rows) * per_row) > memory_bytes:
            most = (memory_bytes - weights) // per_row
            wider = "in_features" if self.in_features >= self.out_features else "out_features"
            name, hint = ("rows", f"rows={most}") if most > 0 else (wider, "a smaller layer")
            raise self.too_large(name, needed, memory_bytes, hint)
