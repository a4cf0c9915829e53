"""Everything that can be known, or can go wrong, before the model is loaded."""

import inspect
import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines import random_weights
from narrowlab.bench.pipelines.parameters import FRAMES_PER_LATENT, Parameters
from narrowlab.bench.pipelines.source import Source
from narrowlab.bench.pipelines.variants import shared_layers
from narrowlab.formats.base import Format, Shape
from narrowlab.formats.registry import AnyFormat
from narrowlab.integrations.fusion import fusable_blocks
from narrowlab.nn.dense import shape_of

RESOLUTION, VIDEO_RESOLUTION, FRAMES = 1024, 480, 81
PROMPTS = [
    'A corner bakery at dawn with a hand-painted sign that reads "FRESH BREAD", wet cobblestones',
    "Close-up portrait of an old fisherman, weathered skin, knitted sweater, overcast light",
]
SUPPLIED = ("self", "prompt", "class_labels")
OTHER_TASKS = ("image", "video", "control_image")  # arguments that mark editing
ALSO_FROM_NOISE = ("Flux2Pipeline", "Flux2KleinPipeline")  # which edit only if given an image
VALUES_PER_PIXEL = 1024  # that a VAE holds at its peak while it decodes, at least
STEP_VALUES_PER_PIXEL = 64  # and a denoiser in a step


@dataclass
class Setup:
    parameters: Parameters  # with what depends on the model filled in
    folder: Path | None  # None for random weights
    denoiser: str  # its name in the pipeline
    layers: list[str]  # those that every format converts
    fusable: bool


def prepare(parameters: Parameters) -> Setup:
    """Download the model if need be. Raises ParameterError if it cannot be had or run here."""
    if parameters.lora and not find_spec("peft"):
        raise ParameterError("lora: it needs peft; run pip install peft")
    if family := parameters.family:
        source, kind = None, getattr(diffusers, family.pipeline)
        with torch.device("meta"):
            skeleton = random_weights.transformer(family, parameters.blocks)
    else:
        source = Source(parameters.model, parameters.folder)
        kind, skeleton = source.pipeline_class, source.skeleton()
    _check_task(parameters.model, kind)
    parameters = _suited(parameters, kind, skeleton)
    layers = shared_layers(skeleton, parameters)
    _check_fit(parameters, skeleton, layers, 0)  # before a download that would be in vain
    if source:
        _check_fit(parameters, skeleton, layers, source.other_weights())
    folder, name = (source.fetch(), source.denoiser) if source else (None, "transformer")
    return Setup(parameters, folder, name, layers, bool(fusable_blocks(skeleton)))


def _check_task(model: str, kind: type) -> None:
    for name, argument in inspect.signature(kind.__call__).parameters.items():
        is_required = argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
        edits = name in OTHER_TASKS and kind.__name__ not in ALSO_FROM_NOISE
        if edits or (is_required and name not in SUPPLIED):
            raise ParameterError(f"model: {model} takes {name!r}; name one that draws from noise")


def _suited(parameters: Parameters, kind: type, skeleton: Any) -> Parameters:
    """Refuse what the pipeline has no use for, and fill in what it needs."""
    takes, model = inspect.signature(kind.__call__).parameters, parameters.model
    is_video = "num_frames" in takes
    if parameters.frames and not is_video:
        raise ParameterError(f"frames: {model} makes no video; leave it unset")
    if parameters.steps_only is False and is_video:
        raise ParameterError(f"steps_only: {model} makes video, whose pictures are not judged")
    reads_prompts = "prompt" in takes and not parameters.is_random
    if parameters.prompts and not reads_prompts:
        raise ParameterError(f"prompts: {model} has no text encoder here; leave them unset")
    if parameters.guidance and "guidance_scale" not in takes:
        raise ParameterError(f"guidance: {model} takes none; leave it at 0")
    update: dict[str, Any] = {"prompts": parameters.prompts or PROMPTS if reads_prompts else []}
    update["steps_only"] = parameters.steps_only or is_video
    if is_video:
        update["frames"] = parameters.frames or takes["num_frames"].default or FRAMES
    if "height" in takes:
        usual = VIDEO_RESOLUTION if is_video else RESOLUTION
        update["resolution"] = parameters.resolution or usual
    elif parameters.resolution not in (None, skeleton.config.get("sample_size")):
        raise ParameterError(f"resolution: {model} draws at one size only; leave it unset")
    return parameters.model_copy(update=update)


def _check_fit(parameters: Parameters, skeleton: nn.Module, layers: list[str], others: int) -> None:
    """A low estimate: all contenders are resident at once, so that they can take turns."""
    size, memory = parameters.torch_dtype.itemsize, parameters.capacity.memory_bytes
    dense = size * (others + sum(weight.numel() for weight in skeleton.parameters()))
    shapes = [shape_of(skeleton.get_submodule(name)) for name in layers]
    copies = [sum(_stored_bytes(one, shape) for shape in shapes) for one in parameters.formats]
    working = size * _working_values(parameters)
    if (needed := dense + sum(copies) + working) <= memory:
        return
    if (least := dense + min(copies, default=0)) > memory:
        name, hint = "model", "a smaller model, or a device with more memory"
        hint = "dtype=bfloat16, " * (size > 2) + "fewer blocks, " * parameters.is_random + hint
    elif least + working > memory:
        name = "resolution"
        hint = "a smaller resolution" + " or fewer frames" * bool(parameters.frames)
        hint += ", and fewer formats" * (needed - working > memory)
    else:
        name, hint = "formats", "fewer formats in one run"
    raise parameters.too_large(name, needed, memory, hint)


def _working_values(parameters: Parameters) -> int:
    pixels = (parameters.resolution or 0) * (parameters.width or 0)
    pixels *= math.ceil((parameters.frames or 1) / FRAMES_PER_LATENT)
    return pixels * (STEP_VALUES_PER_PIXEL if parameters.steps_only else VALUES_PER_PIXEL)


def _stored_bytes(format: AnyFormat, shape: Shape) -> int:
    if isinstance(format, Format) and (layout := format.layout(shape)):
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in layout.values())
    return math.prod(shape) // (1 if format.operand_bits == 8 else 2)  # at least
