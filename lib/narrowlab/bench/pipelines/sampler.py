"""One loaded pipeline, drawing with whichever denoiser it is lent."""

import inspect
import statistics
import time
from itertools import pairwise
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from narrowlab.bench.pipelines import random_zimage
from narrowlab.bench.pipelines.preflight import Setup
from narrowlab.bench.runner import Wrong
from narrowlab.nn.storage import resident_bytes
from narrowlab.runtime.device import synchronize


class Sampler:
    def __init__(self, setup: Setup) -> None:
        self.parameters, self.name = setup.parameters, setup.denoiser
        self.device, self.pipeline = self.parameters.torch_device, _load(setup)
        self.takes = inspect.signature(self.pipeline.__call__).parameters
        self.dense: nn.Module = getattr(self.pipeline, self.name)
        models = [one for one in self.pipeline.components.values() if isinstance(one, nn.Module)]
        for model in models:
            model.eval().requires_grad_(False)
        self.other_bytes = sum(resident_bytes(one) for one in models if one is not self.dense)
        self.requests: list[dict[str, Any]] = [{"prompt": text} for text in self.parameters.prompts]
        if self.parameters.is_random:
            self.requests = [random_zimage.captions(self.dense, self.parameters.seed)]
        self.requests = self.requests or [{}]

    def one_image(self, denoiser: nn.Module) -> Any:
        """What is timed: the first prompt, from its text to its pixels."""
        return self._call(denoiser, self.requests[0], 1, self.parameters.seed)

    def all_images(self, denoiser: nn.Module, other_noise: bool = False) -> Tensor:
        """(count, 3, height, width) bytes, on the CPU."""
        first_seed = self.parameters.seed + other_noise * len(self.requests)
        batches = [
            _as_tensor(self._call(denoiser, request, self.parameters.images, seed))
            for seed, request in enumerate(self.requests, first_seed)
        ]
        if not (images := torch.cat(batches)).isfinite().all():
            raise Wrong("its images hold NaN or infinity")
        return (images.clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1)

    def time_us(self, denoiser: nn.Module) -> dict[str, float]:
        """One image by the wall clock, and the median call of the denoiser within it."""
        marks: list[Any] = []

        def mark(*_: Any) -> None:
            marks.append(self._now())

        with denoiser.register_forward_pre_hook(mark), denoiser.register_forward_hook(mark):
            synchronize(self.device)
            start = time.perf_counter()
            self.one_image(denoiser)
            synchronize(self.device)
            image_us = (time.perf_counter() - start) * 1e6
        steps_ms = [
            begin.elapsed_time(end) if self.device.type == "cuda" else (end - begin) * 1e3
            for begin, end in list(pairwise(marks))[::2]
        ]
        return {"image": image_us, "step": statistics.median(steps_ms) * 1e3}

    def _now(self) -> Any:
        if self.device.type == "cuda":  # waiting here would empty the queue between the steps
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        synchronize(self.device)
        return time.perf_counter()

    def _call(self, denoiser: nn.Module, request: dict[str, Any], count: int, seed: int) -> Any:
        options = self.parameters
        offered = {
            "num_inference_steps": options.steps,
            "height": options.resolution,
            "width": options.resolution,
            "guidance_scale": options.guidance,
            "num_images_per_prompt": count,
            "batch_size": count,
            "class_labels": list(range(count)),
            "generator": torch.Generator().manual_seed(seed),  # the same noise on every device
            "output_type": "pt",
        }
        if "num_images_per_prompt" in self.takes:
            del offered["batch_size"], offered["class_labels"]
        arguments = {name: value for name, value in offered.items() if name in self.takes}
        setattr(self.pipeline, self.name, denoiser)
        try:
            with torch.no_grad():
                return self.pipeline(**request, **arguments).images
        finally:
            setattr(self.pipeline, self.name, self.dense)


def _load(setup: Setup) -> Any:
    device, dtype = setup.parameters.torch_device, setup.parameters.torch_dtype
    if setup.folder is None:
        pipeline = random_zimage.pipeline(device, dtype, setup.parameters.seed)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(setup.folder, dtype=dtype).to(device)
    if type(pipeline.scheduler) is diffusers.DDPMScheduler:  # which is made for a thousand steps
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _as_tensor(images: Any) -> Tensor:
    """Some pipelines answer with channels-last NumPy arrays, whatever they are asked for."""
    if isinstance(images, Tensor):
        return images.float().cpu()
    return torch.from_numpy(images).float().permute(0, 3, 1, 2)
