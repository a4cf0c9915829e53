"""Everything that can be known, or can go wrong, before the model is loaded."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines import random_zimage
from narrowlab.bench.pipelines.parameters import Parameters
from narrowlab.bench.pipelines.source import Source
from narrowlab.bench.pipelines.variants import shared_layers
from narrowlab.formats.base import Format, Shape
from narrowlab.formats.registry import AnyFormat
from narrowlab.integrations.fusion import fusable_blocks
from narrowlab.nn.dense import shape_of

RESOLUTION = 1024
PROMPTS = [
    'A corner bakery at dawn with a hand-painted sign that reads "FRESH BREAD", wet cobblestones',
    "Close-up portrait of an old fisherman, weathered skin, knitted sweater, overcast light",
]
SUPPLIED = ("self", "prompt", "class_labels")
OTHER_TASKS = ("image", "num_frames")  # arguments that mark editing and video
VALUES_PER_PIXEL = 1024  # that a VAE holds at its peak while it decodes, at least


@dataclass
class Setup:
    parameters: Parameters  # with what depends on the model filled in
    folder: Path | None  # None for random weights
    denoiser: str  # its name in the pipeline
    layers: list[str]  # those that every format converts
    fusable: bool


def prepare(parameters: Parameters) -> Setup:
    """Download the model if need be. Raises ParameterError if it cannot be had or run here."""
    source = None if parameters.is_random else Source(parameters.model, parameters.folder)
    with torch.device("meta"):
        skeleton = source.skeleton() if source else random_zimage.transformer()
    kind = source.pipeline_class if source else diffusers.ZImagePipeline
    parameters = _suited(parameters, kind, skeleton)
    layers = shared_layers(skeleton, parameters)
    _check_fit(parameters, skeleton, layers, 0)  # before a download that would be in vain
    if source:
        _check_fit(parameters, skeleton, layers, source.other_weights())
    folder, name = (source.fetch(), source.denoiser) if source else (None, "transformer")
    return Setup(parameters, folder, name, layers, bool(fusable_blocks(skeleton)))


def _suited(parameters: Parameters, kind: type, skeleton: Any) -> Parameters:
    """Refuse what the pipeline has no use for, and fill in what it needs."""
    takes, model = inspect.signature(kind.__call__).parameters, parameters.model
    for name, argument in takes.items():
        is_required = argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
        if name in OTHER_TASKS or (is_required and name not in SUPPLIED):
            raise ParameterError(f"model: {model} takes {name!r}; name one that draws from noise")
    reads_prompts = "prompt" in takes and not parameters.is_random
    if parameters.prompts and not reads_prompts:
        raise ParameterError(f"prompts: {model} has no text encoder here; leave them unset")
    if parameters.guidance and "guidance_scale" not in takes:
        raise ParameterError(f"guidance: {model} takes none; leave it at 0")
    update: dict[str, Any] = {"prompts": parameters.prompts or PROMPTS if reads_prompts else []}
    if "height" in takes:
        update["resolution"] = parameters.resolution or RESOLUTION
    elif parameters.resolution not in (None, skeleton.config.get("sample_size")):
        raise ParameterError(f"resolution: {model} draws at one size only; leave it unset")
    return parameters.model_copy(update=update)


def _check_fit(parameters: Parameters, skeleton: nn.Module, layers: list[str], others: int) -> None:
    """A low estimate: all contenders are resident at once, so that they can take turns."""
    size, memory = parameters.torch_dtype.itemsize, parameters.capacity.memory_bytes
    dense = size * (others + sum(weight.numel() for weight in skeleton.parameters()))
    shapes = [shape_of(skeleton.get_submodule(name)) for name in layers]
    copies = [sum(_stored_bytes(one, shape) for shape in shapes) for one in parameters.formats]
    working = size * VALUES_PER_PIXEL * (parameters.resolution or 0) ** 2
    if (needed := dense + sum(copies) + working) <= memory:
        return
    if (least := dense + min(copies, default=0)) > memory:
        name, hint = "model", "a smaller model, or a device with more memory"
        hint = "dtype=bfloat16, " * (size > 2) + hint
    elif least + working > memory:
        name = "resolution"
        hint = "a smaller resolution" + ", and fewer formats" * (needed - working > memory)
    else:
        name, hint = "formats", "fewer formats in one run"
    raise parameters.too_large(name, needed, memory, hint)


def _stored_bytes(format: AnyFormat, shape: Shape) -> int:
    if isinstance(format, Format) and (layout := format.layout(shape)):
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in layout.values())
    return math.prod(shape) // (1 if format.operand_bits == 8 else 2)  # at least
