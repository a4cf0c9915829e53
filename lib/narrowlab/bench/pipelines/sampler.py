"""One loaded pipeline, drawing with whichever denoiser it is lent."""

import inspect
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from narrowlab.bench.pipelines import random_weights, timing
from narrowlab.bench.pipelines.preflight import Setup
from narrowlab.bench.runner import Wrong
from narrowlab.nn.storage import resident_bytes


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
        if family := self.parameters.family:
            self.requests = [random_weights.captions(self.dense, self.parameters.seed, family)]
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
        image_us, step_us = timing.time_us(self.one_image, denoiser, self.device)
        return {"image": image_us, "step": step_us}

    def _call(self, denoiser: nn.Module, request: dict[str, Any], count: int, seed: int) -> Any:
        options = self.parameters
        offered = {
            "num_inference_steps": options.steps,
            "height": options.resolution,
            "width": options.width,
            "num_frames": options.frames,
            "num_images_per_prompt": count,
            "batch_size": count,
            "class_labels": list(range(count)),
            "generator": torch.Generator().manual_seed(seed),  # the same noise on every device
            "output_type": "pt",
        }
        if "num_images_per_prompt" in self.takes:
            del offered["batch_size"], offered["class_labels"]
        offered |= self._guided(request)
        arguments = {name: value for name, value in offered.items() if name in self.takes}
        setattr(self.pipeline, self.name, denoiser)
        try:
            with torch.no_grad():
                return self.pipeline(**arguments)[0]
        finally:
            setattr(self.pipeline, self.name, self.dense)

    def _guided(self, request: dict[str, Any]) -> dict[str, Any]:
        """`request`, with the guidance under the name that this pipeline heeds."""
        scale, config = self.parameters.guidance, getattr(self.dense, "config", {})
        if not scale:
            request = {name: one for name, one in request.items() if "negative" not in name}
        if "true_cfg_scale" not in self.takes or config.get("guidance_embeds", True):
            return request | {"guidance_scale": scale}
        # Qwen-Image ignores `guidance_scale`, and guides only away from a negative prompt.
        negative = {"negative_prompt": " "} if scale > 1 and "prompt" in request else {}
        return request | negative | {"true_cfg_scale": scale}


def _load(setup: Setup) -> Any:
    given = setup.parameters
    device, dtype = given.torch_device, given.torch_dtype
    if family := given.family:
        pipeline = random_weights.pipeline(device, dtype, given.seed, family, given.blocks)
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
