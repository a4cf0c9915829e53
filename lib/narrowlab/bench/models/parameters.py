"""The parameters of model.ipynb."""

import os
import zlib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator, Field, FiniteFloat, PlainSerializer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from narrowlab.bench import parameters
from narrowlab.bench.models import texts
from narrowlab.bench.models.budget import Budget, budgets
from narrowlab.bench.models.skeleton import folder_of, name_of
from narrowlab.bench.parameters import Flag, ParameterError, Positive, parsing
from narrowlab.bench.parameters.fields import Count
from narrowlab.integrations.compressed.schemes import why_not_exported
from narrowlab.results.layerwise import RECIPE
from narrowlab.results.schema import BASELINES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_CONTEXT = 8
SERVED = "int4g128 int4g64 int4g32 w4a16 w8a16"  # the default formats under `export`


def _model(value: Any) -> str | nn.Module:
    if isinstance(value, str | os.PathLike):
        return str(value).strip()
    if not isinstance(value, nn.Module):
        raise ValueError(
            f"expected a Hub id, a folder or an nn.Module, got {type(value).__name__}; "
            "for a pipeline, give its folder"
        )
    return value


def _patterns(value: Any) -> list[str]:
    listed = value.replace(",", " ").split() if isinstance(value, str) else parsing.items(value)
    return list(map(str, listed))


Budgets = Annotated[
    list[Any], BeforeValidator(budgets), PlainSerializer(lambda listed: list(map(str, listed)))
]
Patterns = Annotated[list[str] | None, BeforeValidator(_patterns)]
Unstored = PlainSerializer(lambda _: None)  # `stored` describes it instead


class Parameters(parameters.WithFormats):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "formats": "codebook3 codebook4 convrotint4 w4a16 codebook5 convrotint5 codebook6 "
            "convrot8",
            "budget": "4.5 6",
            "tokens": 1024,
            "calibration_tokens": 8192,
            "probes": 16,
            "steps": 8,
            "iterations": 5,
        },
        "smoke": {
            "formats": "codebook4 codebook6",
            "budget": "5",
            "tokens": 256,
            "calibration_tokens": 1024,
            "probes": 4,
            "steps": 4,
            "iterations": 3,
        },
    }

    model: Annotated[Any, BeforeValidator(_model), Unstored] = SMOLLM
    inputs: Annotated[Any, Unstored] = None
    budget: Budgets
    tokens: Annotated[int, BeforeValidator(parsing.whole(LEAST_CONTEXT))]  # to choose, and to judge
    calibrate: Flag = True
    calibration_tokens: Annotated[int, BeforeValidator(parsing.whole(LEAST_CONTEXT))]
    batch_size: Positive | None = None
    context: Annotated[int, BeforeValidator(parsing.whole(LEAST_CONTEXT))] = 128
    probes: Positive
    images: Positive = 4  # held out, for each prompt
    steps: Positive
    resolution: Positive | None = None
    guidance: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    include: Patterns = None
    exclude: Patterns = None
    min_features: Count = 0
    convolutions: Flag = False
    export: Flag = False
    compile: Flag = False
    warmup: Count = 1
    timeout: parameters.Seconds = 900.0

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        self = super().resolve(**given)
        if self.export and given.get("formats") in (None, ""):
            self = super().resolve(**given | {"formats": SERVED})
        for reason in filter(None, map(why_not_exported, self.formats if self.export else ())):
            raise ParameterError(f"formats: export means compressed-tensors, and {reason}")
        if self.compile:
            raise ParameterError("compile: this study runs the model eagerly, so leave this off")
        if not self.formats:
            raise ParameterError("formats: a recipe needs at least one beside the baseline")
        if self.batch_size and not any(budget.is_time for budget in self.budget):
            raise ParameterError("batch_size: it is for a time budget, such as budget = '5 ms'")
        for name in self.contenders.keys() & self.recipes.keys():
            raise ParameterError(f"formats: the name {name!r} is taken; give it another")
        if not str(given.get("dtype") or "").strip():
            self.dtype = self._natural_dtype()
        if self.module is None:
            self.lines()  # so that a bad file is refused here
        elif not any(isinstance(leaf, Tensor) for leaf in tree_leaves(self.batch)):
            raise ParameterError("inputs: a module needs a batch: a tensor, or a tuple or dict")
        return self

    @property
    def recipes(self) -> dict[str, Budget]:
        """By their names as contenders."""
        return {RECIPE + str(budget): budget for budget in self.budget}

    @property
    def module(self) -> nn.Module | None:
        return self.model if isinstance(self.model, nn.Module) else None

    @property
    def folder(self) -> Path | None:
        return folder_of(self.model)

    @property
    def batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A module's positional and keyword arguments."""
        if hasattr(self.inputs, "keys"):
            return (), dict(self.inputs)
        return (self.inputs if isinstance(self.inputs, tuple) else (self.inputs,)), {}

    def lines(self) -> list[str]:
        """The text or the prompts; none if the default is wanted."""
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(self.batch)):
            raise ParameterError("inputs: a batch goes with an nn.Module; give text, or the module")
        try:
            return [] if self.inputs is None else texts.lines_of(self.inputs)
        except (OSError, ValueError) as error:
            raise ParameterError(f"inputs: {error}") from None

    def stored(self) -> dict[str, Any]:
        """A user's text stays out, like their paths; its checksum tells two runs apart."""
        stored = super().stored()
        off = ["export"] * (not self.export) + ["batch_size"] * (not self.batch_size)
        for name in off + ["calibrate", "calibration_tokens"] * (not self.calibrate):
            stored.pop(name, None)  # as in the runs of a release that had no such parameters
        if self.module is not None:
            return stored | {"model": name_of(self.model), "inputs": "a batch"}
        inputs = "the default"
        if lines := self.lines():
            file, checksum = texts.file_in(self.inputs), zlib.crc32("\n".join(lines).encode())
            inputs = f"{file.name if file else 'text'}, CRC {checksum:08x}"
        return stored | {"model": name_of(self.model), "inputs": inputs}

    def _natural_dtype(self) -> str:
        """A module's own. Otherwise 16 bits, but not on a CPU, where they are often very slow."""
        if self.module is not None:
            own = (str(one.dtype).removeprefix("torch.") for one in self.module.parameters())
            return next((name for name in own if name in BASELINES), "float32")
        return "float32" if self.torch_device == torch.device("cpu") else "bfloat16"
