"""The parameters of images.ipynb."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.models.skeleton import folder_of, name_of
from narrowlab.bench.parameters import Flag, ParameterError, Positive, parsing
from narrowlab.bench.parameters.fields import Count
from narrowlab.bench.parameters.prompts import lines_of

ZIMAGE, DDPM = "Tongyi-MAI/Z-Image-Turbo", "google/ddpm-cifar10-32"
PATCH = 16  # pixels to a token, in Z-Image and FLUX


def _resolution(value: Any) -> int:
    if (pixels := parsing.whole(PATCH)(value)) % PATCH:
        nearest = round(pixels / PATCH) * PATCH
        raise ValueError(f"it must be a multiple of {PATCH}; the nearest valid value is {nearest}")
    return pixels


def _guidance(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{value!r} is not a scale such as 0 or 3.5")


class Parameters(parameters.WithFormats):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "formats": "convrot8 convrotint4 fp8 fp8_row",
            "images": 1,
            "steps": 8,
            "min_features": 512,
            "convolutions": False,
            "compile": True,
        },
        "smoke": {
            "formats": "convrot8 qint8",
            "dtype": "float32",
            "images": 2,
            "steps": 4,
            "min_features": 0,
            "convolutions": True,
            "compile": False,
        },
    }

    model: Annotated[str, BeforeValidator(lambda value: str(value).strip())] = ""
    weights: Annotated[str, BeforeValidator(parsing.choice("pretrained", "random"))] = "pretrained"
    prompts: Annotated[list[str], BeforeValidator(lines_of)] = []  # noqa: RUF012
    images: Positive  # for each prompt
    steps: Positive
    resolution: Annotated[int | None, BeforeValidator(_resolution)] = None
    guidance: Annotated[float, BeforeValidator(_guidance)] = 0.0
    min_features: Count
    convolutions: Flag
    fuse: Flag = True
    seed: Count = 42
    iterations: Positive = 3
    warmup: Count = 0  # checking a contender has made an image already
    timeout: parameters.Seconds = 900.0

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        self = super().resolve(**given)
        if self.cache != "cold":
            raise ParameterError("cache: a pipeline is timed as it runs, so leave this at cold")
        self.model = self.model or (ZIMAGE if self.is_random or self.preset == "full" else DDPM)
        if self.is_random and self.model != ZIMAGE:
            raise ParameterError(f"weights: random builds {ZIMAGE} alone; leave model unset")
        return self

    @property
    def is_random(self) -> bool:
        return self.weights == "random"

    @property
    def folder(self) -> Path | None:
        return folder_of(self.model)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"model": name_of(self.model)}
