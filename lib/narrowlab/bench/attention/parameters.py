"""The parameters of attention.ipynb."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.models.parameters import SMOLLM
from narrowlab.bench.models.skeleton import name_of
from narrowlab.bench.parameters import Flag, parsing
from narrowlab.bench.parameters.fields import Positive, many
from narrowlab.ops.attention.public import WIDTHS

KINDS = ("gaussian", "outliers", "sink", "model")
SIZES = "24x1024 24x2048 30x4128 24x8192 12x32760"
BYTES_A_CHANNEL = 64  # of each head and token: the inputs, their copies, and fp32 for the reference


def _pairs(value: Any) -> list[Any]:
    try:
        found = parsing.shapes(value, ())
    except ValueError:
        found = []
    if not found or any(len(one) != 2 for one in found):
        raise ValueError(f"{value!r} is not heads×tokens, such as 30x4128, or a list of those")
    return list(dict.fromkeys(found))


class Parameters(parameters.Parameters):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {"sizes": SIZES, "data": KINDS, "context": 4096, "iterations": 15},
        "smoke": {"sizes": "8x256 8x1024", "data": KINDS, "context": 1024, "iterations": 3},
    }

    sizes: Annotated[list[tuple[int, int]], BeforeValidator(_pairs)]
    head_dim: Annotated[int, BeforeValidator(parsing.choice(*map(str, WIDTHS)))] = 128
    causal: Flag = False
    data: many(parsing.choice(*KINDS))  # type: ignore[valid-type]
    model: Annotated[str, BeforeValidator(lambda value: str(value).strip())] = SMOLLM
    context: Positive
    peers: Flag = True

    def check_fit(self) -> None:
        heads, tokens = max(self.sizes, key=lambda pair: pair[0] * pair[1])
        each, memory = heads * self.head_dim * BYTES_A_CHANNEL, self.capacity.memory_bytes
        if tokens * each > memory:
            raise self.too_large("sizes", tokens * each, memory, f"{heads}x{memory // each}")

    def stored(self) -> dict[str, Any]:
        sizes = [f"{heads}x{tokens}" for heads, tokens in self.sizes]
        return super().stored() | {"model": name_of(self.model), "sizes": sizes}
