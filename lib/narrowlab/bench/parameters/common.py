"""The parameters that every study takes."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import torch
from pydantic import BaseModel, BeforeValidator, PrivateAttr, ValidationError

from narrowlab.bench import scheduler
from narrowlab.bench.parameters import parsing
from narrowlab.bench.parameters.fields import Count, Flag, Folder, Positive, Seconds
from narrowlab.cells import given_in
from narrowlab.results.schema import BASELINES
from narrowlab.results.wording import suggest
from narrowlab.runtime import device as devices

Parsed = TypeVar("Parsed")


class ParameterError(ValueError):
    """Names the parameter, and is raised before anything is measured."""

    def _render_traceback_(self) -> list[str]:
        return [f"ParameterError: {self}"]  # IPython shows this instead of our call stack


def parse_device(value: Any, remote: Collection[str] = ()) -> str:
    """`remote` are the devices of a cluster's worker, which then count instead of ours."""
    here, text = list(remote) or devices.available(), str(value).strip().lower()
    name = {"auto": here[0], "cuda": "cuda:0", "gpu": "cuda:0"}.get(text, text)
    if name not in here:
        where = "on the cluster's workers" if remote else "here"
        raise ValueError(f"there is no device {value!r} {where}; {suggest(text, ['auto', *here])}")
    return name


_preset = parsing.choice("smoke", "full", "cpu")
_dtype = parsing.choice(
    *BASELINES, **{short: name for name, short in BASELINES.items()}, half="float16"
)


class Parameters(BaseModel):
    """None, or leaving a parameter out, takes its value from the preset."""

    PRESETS: ClassVar[dict[str, Any]] = {"full": {"iterations": 30}, "smoke": {"iterations": 10}}
    IF_LISTED: ClassVar[tuple[str, ...]] = ()  # which a released notebook may use as variables
    REPLACES: ClassVar[dict[str, tuple[str, ...]]] = {}  # the presets that a given one sets aside
    UNUSED: ClassVar[tuple[str, ...]] = ()  # which this study refuses
    MPS_DTYPE: ClassVar[str] = "bfloat16"  # what `auto` is there
    FOR_REPLAY: ClassVar[tuple[str, ...]] = ("replay", "out", "strict")

    device: str
    preset: Annotated[str, BeforeValidator(_preset)]
    dtype: Annotated[str, BeforeValidator(_dtype)] = "bfloat16"
    compile: Flag = False
    seed: Count = 0
    warmup: Count = 3
    iterations: Positive
    cache: Annotated[str, BeforeValidator(parsing.choice("cold", "warm", "both"))] = "cold"
    timeout: Seconds = 300.0
    isolate: Flag = True
    out: Folder = None
    replay: Folder = None
    resume: Folder = None
    cluster: str | None = None
    _remote: dict[str, scheduler.Capacity] = PrivateAttr({})

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Check the parameters among a notebook's `globals()`."""
        return cls.resolve(**given_in(namespace, cls.model_fields, cls.IF_LISTED))

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        for name in given.keys() - cls.model_fields.keys():
            raise ParameterError(
                f"there is no parameter {name!r}; {suggest(name, cls.model_fields)}"
            )
        given = {name: value for name, value in given.items() if not _is_unset(value)}
        for name in given.keys() & cls.UNUSED:
            raise ParameterError(f"{name}: this notebook has no use for it; try micro.ipynb")
        if "replay" in given:  # the stored run has its own parameters, and may be from a GPU
            given = {name: given[name] for name in cls.FOR_REPLAY if name in given}
        remote: dict[str, scheduler.Capacity] = {}
        if "cluster" in given:
            given["cluster"] = parsed("cluster", scheduler.parse, given["cluster"])
            remote = cls._ask_cluster(given)
        device = parsed("device", parse_device, given.get("device", "auto"), remote)
        default = "full" if device.startswith("cuda") else "cpu" if device == "cpu" else "smoke"
        preset = parsed("preset", _preset, given.get("preset", default))
        preset = preset if preset in cls.PRESETS else "smoke"  # most studies have none for a CPU
        aside = {name for one in given for name in cls.REPLACES.get(one, ())}
        values = {name: value for name, value in cls.PRESETS[preset].items() if name not in aside}
        if str(given.get("dtype", "auto")).strip().lower() == "auto":
            given["dtype"] = values.get("dtype", cls.MPS_DTYPE if device == "mps" else "bfloat16")
        try:
            self = cls.model_validate(values | given | {"device": device, "preset": preset})
        except ValidationError as error:
            problems = [
                f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            ]
            raise ParameterError("\n".join(problems)) from None
        if self.seed >= 2**63:
            raise ParameterError(f"seed: too large; the nearest valid value is {2**63 - 1}")
        if self.cluster == scheduler.LOCAL and ":" in str(given.get("device")):
            raise ParameterError(
                f"device: a local cluster takes every GPU; choose some with {scheduler.VISIBLE}"
            )
        self._remote = remote
        self.check_fit()
        return self

    @classmethod
    def _ask_cluster(cls, given: dict[str, Any]) -> dict[str, scheduler.Capacity]:
        """A scheduler's workers may have GPUs that this machine, a login node say, has not."""
        if not parsed("isolate", parsing.flag, given.get("isolate", True)):
            raise ParameterError("isolate: a cluster measures in processes of its own; leave it on")
        if given["cluster"] == scheduler.LOCAL:
            return {}
        timeout = given.get("timeout", cls.model_fields["timeout"].default)
        timeout_s = parsed("timeout", parsing.seconds, timeout)
        return parsed("cluster", scheduler.remote_devices, given["cluster"], timeout_s)

    def check_fit(self) -> None:
        """Raise ParameterError if the run cannot fit in the device's memory."""

    def fit(self, name: str, value: int, bytes_each: int, other_bytes: int, otherwise: str) -> None:
        """For a run that grows with the parameter `name`. If none fits, `otherwise` is to blame."""
        memory = self.capacity.memory_bytes
        if (needed := other_bytes + value * bytes_each) > memory:
            most = (memory - other_bytes) // bytes_each
            name, hint = (name, f"{name}={most}") if most > 0 else (otherwise, "a smaller layer")
            raise self.too_large(name, needed, memory, hint)

    def multiple(self, name: str, step: int, *values: int) -> None:
        for value in (value for value in values if value % step):
            nearest = max(step, round(value / step) * step)
            raise ParameterError(
                f"{name}: {value} is not a multiple of {step}; the nearest valid value is {nearest}"
            )

    def too_large(self, name: str, needed: int, memory_bytes: int, hint: str) -> ParameterError:
        limit = f" under {self.capacity.limit}" * bool(self.capacity.limit)
        return ParameterError(
            f"{name}: the run needs about {needed / 1e9:,.1f} GB and {self.device} has "
            f"{memory_bytes / 1e9:,.1f} GB{limit}; try {hint}"
        )

    @property
    def capacity(self) -> scheduler.Capacity:
        """Of the device that measures, which may be a cluster's."""
        return self._remote.get(self.device) or scheduler.capacity(self.torch_device)

    @property
    def baseline(self) -> str:
        """The name of the unquantized contender."""
        return BASELINES[self.dtype]

    @property
    def compilations(self) -> list[bool]:
        """The values of `compiled` that modes take."""
        return [False, True] if self.compile else [False]

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def stored(self) -> dict[str, Any]:
        """What goes into the result file. Paths and addresses stay out, since reports travel."""
        left_out = {"out", "replay", "resume", "cluster", *self.UNUSED}
        return self.model_dump(mode="json", exclude=left_out)

    def __repr__(self) -> str:
        shown = {"replay": str(self.replay)} if self.replay else self.stored()
        shown |= {name: str(value) for name in ("resume", "cluster") if (value := vars(self)[name])}
        return "\n".join(f"{name} = {value!r}" for name, value in shown.items())


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def parsed(name: str, parse: Callable[..., Parsed], *values: Any) -> Parsed:
    try:
        return parse(*values)
    except ValueError as error:
        raise ParameterError(f"{name}: {error}") from None
