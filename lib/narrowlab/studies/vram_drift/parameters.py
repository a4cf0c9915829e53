"""The parameters of vram_drift.ipynb."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.parameters import Positive, parsing
from narrowlab.formats.registry import OURS

OUTLIER_GAIN = 30


def _outliers(value: Any) -> int:
    """How many times larger the outlier channels are; true is the usual 30, and false is none."""
    text = str(value).strip().lower()
    if text in parsing.YES + parsing.NO:
        return OUTLIER_GAIN * parsing.flag(text)
    return parsing.whole(0)(value)


class Parameters(parameters.WithFormats):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "formats": [*OURS, "float8", "qfloat8"],
            "blocks": 8,
            "tokens": 4096,
            "dim": 3072,
            "compile": True,
            "warmup": 1,
            "iterations": 15,
        },
        "smoke": {
            "formats": "convrot8 convrotint4 convrot4 w8a8fp8 qfloat8",
            "blocks": 3,
            "tokens": 64,
            "dim": 256,
            "compile": False,
            "warmup": 1,
            "iterations": 5,
        },
    }

    blocks: Positive
    tokens: Positive
    dim: Positive
    outliers: Annotated[int, BeforeValidator(_outliers)] = OUTLIER_GAIN
    timeout: parameters.Seconds = 900.0  # enough for quanto to build its extension

    @property
    def inputs(self) -> dict[str, int]:
        """The kinds of input, each with the gain of its outliers."""
        return {"gaussian": 0} | ({"outliers": self.outliers} if self.outliers else {})

    def check_fit(self, memory_bytes: int) -> None:
        """A low estimate: all contenders are resident at once, so that they can take turns."""
        size = self.torch_dtype.itemsize
        weights = 10 * self.dim**2 * (2 * size + len(self.formats) // 2)
        activations = 8 * self.tokens * self.dim * size
        if (needed := self.blocks * (weights + activations)) > memory_bytes:
            most = memory_bytes // (weights + activations)
            name = "blocks" if most else "dim" if weights > activations else "tokens"
            hint = f"blocks={most}, or fewer formats" if most else f"a smaller {name}"
            raise self.too_large(name, needed, memory_bytes, hint)
