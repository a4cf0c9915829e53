"""The parameters of decode.ipynb."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.models.parameters import SMOLLM
from narrowlab.bench.models.skeleton import name_of
from narrowlab.bench.parameters import Flag, ParameterError, parsing
from narrowlab.bench.parameters.fields import Count, Sizes

LLAMA, QWEN = "Llama-3.1-8B", "Qwen3-30B-A3B"  # whose sizes are built in


class Parameters(parameters.WithFormats):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "model": LLAMA,
            "formats": "w4a16 int4g128 w8a16",
            "batch": "1 16",
            "context": "128 8192",
            "new_tokens": 100,
            "compile": True,
            "iterations": 3,
        },
        "smoke": {
            "model": SMOLLM,
            "formats": "w4a16",
            "batch": "1 4",
            "context": "32",
            "new_tokens": 12,
            "dtype": "float32",
            "iterations": 3,
        },
    }
    UNUSED: ClassVar[tuple[str, ...]] = ("cache",)

    model: Annotated[str, BeforeValidator(lambda value: str(value).strip())]
    weights: Annotated[str, BeforeValidator(parsing.choice("pretrained", "random"))] = "pretrained"
    batch: Sizes
    context: Sizes
    new_tokens: Annotated[int, BeforeValidator(parsing.whole(2))]
    peers: Flag = True
    warmup: Count = 0  # each contender has generated twice by then, for its checks
    timeout: parameters.Seconds = 900.0

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        self = super().resolve(**given)
        if name := {one.lower(): one for one in (LLAMA, QWEN)}.get(self.model.lower()):
            if given.get("weights") and self.weights != "random":
                raise ParameterError(f"weights: {name} is only sizes; give a Hub id or a folder")
            self.model, self.weights = name, "random"
        return self

    @property
    def cases(self) -> list[dict[str, int]]:
        """Each batch at the first context, and each context at the first batch."""
        assert self.batch and self.context
        pairs = [(batch, self.context[0]) for batch in self.batch]
        pairs += [(self.batch[0], context) for context in self.context]
        return [{"batch": batch, "context": context} for batch, context in dict.fromkeys(pairs)]

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"model": name_of(self.model)}
