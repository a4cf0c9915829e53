"""diffusers pipelines, loaded and judged as in the images study."""

from copy import copy
from functools import cached_property
from typing import Any

from torch import nn

from narrowlab.bench.error import relative_error
from narrowlab.bench.images import Judge, contact_sheet
from narrowlab.bench.models.parameters import Parameters
from narrowlab.bench.models.task import Task
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines import preflight
from narrowlab.bench.pipelines.parameters import Parameters as PipelineParameters
from narrowlab.bench.pipelines.sampler import Sampler
from narrowlab.bench.runner import Checked
from narrowlab.convert.calibration.batches import Call, calls_of

RESOLUTION = 512  # a backward pass through the denoiser has to fit
SHARED = "device dtype seed images steps resolution guidance convolutions cluster"


class Denoising(Task):
    """It chooses and calibrates on the denoiser's steps, and judges on other prompts and noise."""

    def __init__(self, setup: preflight.Setup, calibrates: bool = False) -> None:
        self.sampler = sampler = Sampler(setup)
        requests, given = sampler.requests, setup.parameters
        half = (len(requests) + 1) // 2
        first, sampler.requests = requests[:half], requests[half:] or requests
        choosing = self._steps(first[::2], 1, given.seed + len(requests))
        super().__init__(sampler.dense, choosing, [])
        if calibrates:
            seed = given.seed + 2 * len(requests)
            self.calibrating = self._steps(first[1::2] or first, given.images, seed)

    def _steps(self, requests: list[dict[str, Any]], images: int, seed: int) -> list[Call]:
        """Each request takes the next seed."""
        sampler = copy(self.sampler)
        sampler.parameters = sampler.parameters.model_copy(update={"images": images, "seed": seed})
        sampler.requests = requests
        return calls_of(sampler.dense, sampler.all_images)

    def judge(self, model: nn.Module) -> Checked:
        reference = self._judge.reference
        drawn = reference if model is self.dense else self.sampler.all_images(model)
        checked = Checked("", **self._judge(drawn)._asdict(), files={"": contact_sheet(drawn)})
        greys = reference.float().mean((1, 2, 3), keepdim=True)  # brightness would hide an error
        checked.metrics["rel_error"] = relative_error(drawn, reference, greys)
        checked.series["rel_error"] = list(map(relative_error, drawn, reference, greys))
        return checked

    def time_us(self, model: nn.Module) -> float:
        return self.sampler.time_us(model)["step"]

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.sampler.all_images(self.dense))


def prepare(parameters: Parameters) -> preflight.Setup:
    if len(prompts := parameters.lines()) == 1:
        raise ParameterError("inputs: give two prompts or more, since half of them are held out")
    settings = PipelineParameters.resolve(
        **{name: getattr(parameters, name) for name in SHARED.split()},
        model=parameters.model,
        prompts=prompts or None,
        formats="bf16",
        min_features=0,
        steps_only=False,
    )
    try:
        setup = preflight.prepare(settings)
    except ParameterError as error:  # in this notebook's words
        message = str(error).replace("prompts:", "inputs:").replace("steps_only:", "model:")
        raise ParameterError(message) from None
    if setup.parameters.resolution and not parameters.resolution:
        setup.parameters.resolution = RESOLUTION
    return setup
