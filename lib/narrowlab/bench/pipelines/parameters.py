"""The parameters of images.ipynb."""

import math
import operator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator

from narrowlab.bench import parameters
from narrowlab.bench.models.skeleton import folder_of, name_of
from narrowlab.bench.parameters import Flag, ParameterError, Positive, parsing
from narrowlab.bench.parameters.fields import Count
from narrowlab.bench.parameters.prompts import lines_of
from narrowlab.bench.pipelines.families import FAMILIES, ZIMAGE, Family, family_named
from narrowlab.formats.libraries import Library
from narrowlab.results.wording import suggest

DDPM = "google/ddpm-cifar10-32"
PATCH = 16  # pixels to a token's side, in every family
FRAMES_PER_LATENT = 4  # after the first, which has one to itself
LORA_RANK = 32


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


def _frames(value: Any) -> int:
    if ((frames := parsing.whole(1)(value)) - 1) % FRAMES_PER_LATENT:
        nearest = round((frames - 1) / FRAMES_PER_LATENT) * FRAMES_PER_LATENT + 1
        raise ValueError(
            f"it must be 1 more than a multiple of {FRAMES_PER_LATENT}; "
            f"the nearest valid value is {nearest}"
        )
    return frames


def _blocks(value: Any) -> list[int]:
    """Reads `10`, `6+12` or `6, 12`."""
    listed = parsing.items(value.replace("+", " ") if isinstance(value, str) else value)
    return list(map(parsing.whole(1), listed))


def _rank(value: Any) -> int:
    """True is the usual 32, and false is none."""
    text = str(value).strip().lower()
    is_flag = text in parsing.YES + parsing.NO and not text.isdigit()
    return LORA_RANK * parsing.flag(value) if is_flag else parsing.whole(0, 1024)(value)


def _compile(value: Any) -> bool | str:
    with suppress(ValueError):
        return parsing.flag(value)
    return parsing.choice("true", "false", "baseline")(value)


class Parameters(parameters.WithFormats):
    IF_LISTED = ("blocks", "frames", "steps_only", "attention", "lora")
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
    blocks: Annotated[list[int] | None, BeforeValidator(_blocks)] = None
    prompts: Annotated[list[str], BeforeValidator(lines_of)] = []  # noqa: RUF012
    images: Positive  # for each prompt
    steps: Positive
    resolution: Annotated[int | None, BeforeValidator(_resolution)] = None
    frames: Annotated[int | None, BeforeValidator(_frames)] = None
    steps_only: Flag | None = None  # on for video
    guidance: Annotated[float, BeforeValidator(_guidance)] = 0.0
    min_features: Count
    convolutions: Flag
    fuse: Flag = True
    attention: Flag = False
    lora: Annotated[int, BeforeValidator(_rank)] = 0
    compile: Annotated[Any, BeforeValidator(_compile)] = False
    seed: Count = 42
    iterations: Positive = 3
    warmup: Count = 0  # checking a contender has made an image already
    timeout: parameters.Seconds = 900.0

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        self = super().resolve(**given)
        if self.cache != "cold":
            raise ParameterError("cache: a pipeline is timed as it runs, so leave this at cold")
        if not self.model:
            self.model = ZIMAGE.hub_id if self.is_random or self.preset == "full" else DDPM
        elif (family := family_named(self.model)) and (self.is_random or not self.folder):
            self.model = family.hub_id
        self._check_blocks(self.family)
        for name in ("attention", "lora"):
            if getattr(self, name) and all(isinstance(one, Library) for one in self.formats):
                raise ParameterError(f"{name}: it goes with our formats; add one, such as convrot8")
        return self

    def _check_blocks(self, family: Family | None) -> None:
        if not self.blocks:
            return
        if not family:
            raise ParameterError("blocks: a trained model needs all of its own; set weights=random")
        most = list(family.blocks.values())
        if len(self.blocks) != len(most) or any(map(operator.gt, self.blocks, most)):
            whole, how = "+".join(map(str, most)), "two such counts" if most[1:] else "one count"
            raise ParameterError(f"blocks: {family.name} has {whole}; give {how}, and no more")

    @property
    def is_random(self) -> bool:
        return self.weights == "random"

    @property
    def family(self) -> Family | None:
        """The one to build, if the weights are random."""
        if not self.is_random:
            return None
        if not (family := family_named(self.model)):
            hint = suggest(self.model.rpartition("/")[2], [one.name for one in FAMILIES])
            raise ParameterError(f"model: weights=random cannot build {self.model}; {hint}")
        return family

    @property
    def width(self) -> int | None:
        """`resolution` is the height. Images are square, and video is 832×480 or 1280×720."""
        if self.frames and self.resolution:
            return max(self.resolution * 16 // 9 // (2 * PATCH), 1) * 2 * PATCH
        return self.resolution

    @property
    def folder(self) -> Path | None:
        return folder_of(self.model)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"model": name_of(self.model)}
