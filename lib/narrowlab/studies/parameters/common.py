"""The parameters that every study takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BaseModel, BeforeValidator, ValidationError

from narrowlab.results.schema import BASELINES
from narrowlab.results.wording import suggest
from narrowlab.runtime import device as devices
from narrowlab.studies.parameters import parsing
from narrowlab.studies.parameters.notebook import given_in


class ParameterError(ValueError):
    """Names the parameter, and is raised before anything is measured."""

    def _render_traceback_(self) -> list[str]:
        return [f"ParameterError: {self}"]  # IPython shows this instead of our call stack


def parse_device(value: Any) -> str:
    here, text = devices.available(), str(value).strip().lower()
    name = {"auto": here[0], "cuda": "cuda:0", "gpu": "cuda:0"}.get(text, text)
    if name not in here:
        raise ValueError(f"there is no device {value!r} here; {suggest(text, ['auto', *here])}")
    return name


def _path(value: Any) -> Path | None:
    return None if value is None else Path(str(value)).expanduser()


Positive = Annotated[int, BeforeValidator(parsing.whole(1))]
Count = Annotated[int, BeforeValidator(parsing.whole(0))]
Flag = Annotated[bool, BeforeValidator(parsing.flag)]
Seconds = Annotated[float, BeforeValidator(parsing.seconds)]
Folder = Annotated[Path | None, BeforeValidator(_path)]
_preset = parsing.choice("smoke", "full")
_dtype = parsing.choice(
    *BASELINES, **{short: name for name, short in BASELINES.items()}, half="float16"
)


class Parameters(BaseModel):
    """None, or leaving a parameter out, takes its value from the preset."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]]
    FOR_REPLAY: ClassVar[tuple[str, ...]] = ("replay", "out", "strict")

    device: Annotated[str, BeforeValidator(parse_device)]
    preset: Annotated[str, BeforeValidator(_preset)]
    dtype: Annotated[str, BeforeValidator(_dtype)] = "bfloat16"
    compile: Flag
    seed: Count = 0
    warmup: Count = 3
    iterations: Positive
    cache: Annotated[str, BeforeValidator(parsing.choice("cold", "warm", "both"))] = "cold"
    timeout: Seconds = 300.0
    isolate: Flag = True
    out: Folder = None
    replay: Folder = None

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Check the parameters among a notebook's `globals()`."""
        return cls.resolve(**given_in(namespace, cls.model_fields))

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        for name in given.keys() - cls.model_fields.keys():
            raise ParameterError(
                f"there is no parameter {name!r}; {suggest(name, cls.model_fields)}"
            )
        given = {name: value for name, value in given.items() if not _is_unset(value)}
        if "replay" in given:  # the stored run has its own parameters, and may be from a GPU
            given = {name: given[name] for name in cls.FOR_REPLAY if name in given}
        device = _one("device", parse_device, given.get("device", "auto"))
        default = "full" if device.startswith("cuda") else "smoke"
        preset = _one("preset", _preset, given.get("preset", default))
        try:
            self = cls.model_validate(
                cls.PRESETS[preset] | given | {"device": device, "preset": preset}
            )
        except ValidationError as error:
            problems = [
                f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            ]
            raise ParameterError("\n".join(problems)) from None
        if self.seed >= 2**63:
            raise ParameterError(f"seed: too large; the nearest valid value is {2**63 - 1}")
        self.check_fit(devices.memory_bytes(self.torch_device))
        return self

    def check_fit(self, memory_bytes: int) -> None:
        """Raise ParameterError if the run cannot fit in that much memory."""

    def too_large(self, name: str, needed: int, memory_bytes: int, hint: str) -> ParameterError:
        return ParameterError(
            f"{name}: the run needs about {needed / 1e9:,.1f} GB and {self.device} has "
            f"{memory_bytes / 1e9:,.1f} GB; try {hint}"
        )

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch_device, self.torch_dtype)

    def stored(self) -> dict[str, Any]:
        """What goes into the result file. Paths stay out, since reports travel."""
        return self.model_dump(mode="json", exclude={"out", "replay"})

    def __repr__(self) -> str:
        shown = {"replay": str(self.replay)} if self.replay else self.stored()
        return "\n".join(f"{name} = {value!r}" for name, value in shown.items())


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _one(name: str, parse: Any, value: Any) -> str:
    try:
        return parse(value)
    except ValueError as error:
        raise ParameterError(f"{name}: {error}") from None
