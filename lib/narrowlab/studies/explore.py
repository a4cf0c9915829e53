"""What do outliers do to a format, and what does rotation do to the outliers?"""

import logging
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator
from torch import Tensor

from narrowlab.bench import layers
from narrowlab.bench.parameters import Flag, ParameterError, parsing
from narrowlab.bench.runner import Case, Entry
from narrowlab.bench.runner.jobs import Measure, Survey
from narrowlab.bench.timing import Copies
from narrowlab.formats.registry import AnyFormat
from narrowlab.formats.scaled import Scaled
from narrowlab.numerics import hadamard
from narrowlab.results.schema import Labels, Result, Row
from narrowlab.studies import micro
from narrowlab.views import explore as view
from narrowlab.views.report import Report, draw

__all__ = ["Parameters", "measure"]

FORMATS = "convrot8 convrotint4 convrotcomfyw4a4 convrot4 w4a4 w8a8fp8 w4a16 codebook4a4"
FOR_SWEEPS = ("compile", "train", "isolate", "resume", "cluster")
BINS = 101  # odd, so that zero has one of its own
MOST_TOKENS = 1024  # that the histogram counts


class Parameters(micro.Parameters):
    """`formats` and `shapes` fill the menus, which start at the first of each."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {"shapes": "dit", "formats": FORMATS, "iterations": 10},
        "smoke": {"shapes": "smoke 1x256x256 16x1024x256", "formats": FORMATS, "iterations": 5},
    }

    outliers: Annotated[int, BeforeValidator(parsing.whole(0))] = 30
    compile: Flag = False
    train: Flag = False
    isolate: Flag = False

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        for name in FOR_SWEEPS:
            if given.get(name) is not None:
                raise ParameterError(f"{name}: explore measures one layer, here; use micro.ipynb")
        self = super().resolve(**given)
        if not self.formats:
            raise ParameterError("formats: name at least one beside the baseline")
        return self

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in super().stored().items() if name not in FOR_SWEEPS}


def measure(parameters: Parameters, problem: micro.Problem, name: str, outliers: int) -> Report:
    """One layer in the format `name`, beside the dense layer, and beside itself unrotated."""
    format = parameters.contenders[name]
    block = format.block_size(problem[1]) if isinstance(format, Scaled) else 1
    formats: list[AnyFormat | None] = [format]
    if isinstance(format, Scaled) and block > 1:
        formats.append(format.variant("rotation=1"))
    chosen = {"formats": formats, "shapes": [problem], "M": None, "outliers": outliers}
    parameters = parameters.model_copy(update=chosen)
    facts, messages = _survey(parameters.torch_device, parameters.torch_dtype), list[Any]()
    mode: Labels = {"pass": "inference", "compiled": False}
    entries = [Entry(contender, mode, every_clock=False) for contender in parameters.contenders]
    labels: Labels = dict(zip("MKN", problem, strict=True))
    case = Case(labels, parameters, entries, partial(WithOutliers, parameters))
    Measure(case, facts["ceilings"], set())(messages.append)
    rows = [message for message in messages if isinstance(message, Row)]
    x = _tokens(parameters)[:MOST_TOKENS]
    shown = block if block > 1 else hadamard.block_size(problem[1])
    before, after = _spread(x), _spread(hadamard.rotate(x, shown))
    rotation = view.Rotation(block=shown, is_applied=block > 1, before=before, after=after)
    result = Result(
        study="explore", complete=True, parameters=parameters.stored(), environment=facts, rows=rows
    )
    return draw(result.model_copy(update={"rotation": rotation.model_dump()}))


class WithOutliers(micro.OneLayer):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters, *parameters.problems[0])
        self.x = parameters.place(_tokens(parameters))
        self.x_copies = Copies(self.x.clone)


def _tokens(parameters: Parameters) -> Tensor:
    m, k, _ = parameters.problems[0]
    # The next seed, so that tokens do not repeat the weight's random numbers.
    generator = torch.Generator().manual_seed(parameters.seed + 1)
    return layers.gaussian_tokens(m, k, generator, parameters.outliers)


def _spread(x: Tensor) -> view.Spread:
    """As a quantizer with one scale a token sees `x`."""
    scaled = x / x.abs().amax(1, keepdim=True)
    shares = torch.histc(scaled, BINS, -1, 1) / scaled.numel()
    crest = scaled.square().mean(1).rsqrt().mean()
    return view.Spread(shares=[round(one, 7) for one in shares.tolist()], crest=float(crest))


@cache
def _survey(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    # Importing torchao logs deprecations here, which would stand above the controls.
    logger = logging.getLogger("torch.utils._pytree")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        Survey(device, dtype)(facts.update)
    finally:
        logger.disabled = was_disabled
    return facts
