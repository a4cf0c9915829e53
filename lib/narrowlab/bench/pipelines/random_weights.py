"""A family's pipeline with random weights and no text encoder. Needs no download."""

import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import nn

from narrowlab.bench.pipelines.families import ZIMAGE, Family


def transformer(family: Family = ZIMAGE, blocks: Sequence[int] | None = None) -> nn.Module:
    counts = dict(zip(family.blocks, blocks, strict=True)) if blocks else family.blocks
    model = getattr(diffusers, family.transformer)(**family.transformer_options | counts)
    for name, weight in model.named_parameters():
        if name.endswith("pad_token"):  # zeros, which torchao's row-wise FP8 would turn into NaN
            nn.init.normal_(weight)
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):  # as when it is loaded
            weight.data = weight.data.float()
    return model


def pipeline(
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
    family: Family = ZIMAGE,
    blocks: Sequence[int] | None = None,
) -> Any:
    """Initialised on `device` in `dtype`, with no wider copy on the way."""
    kind = getattr(diffusers, family.pipeline)
    takes = inspect.signature(kind).parameters
    parts: dict[str, Any] = {one: None for one in takes if one.startswith(("text_", "tokenizer"))}
    torch.manual_seed(seed)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            parts["transformer"] = transformer(family, blocks)
            parts["vae"] = getattr(diffusers, family.vae)(**family.vae_options)
    finally:
        torch.set_default_dtype(default)
    return kind(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), **parts)


def captions(model: Any, seed: int, family: Family = ZIMAGE) -> dict[str, Any]:
    """The arguments that stand in for an encoded prompt, and for a negative one."""
    generator, arguments = torch.Generator().manual_seed(seed), {}
    dtype = max(model.parameters(), key=torch.numel).dtype  # a few small ones may be in fp32
    for name, sizes in family.captions.items():
        shape = [model.config[size] if isinstance(size, str) else size for size in sizes]
        pair = torch.randn(2, 1, *shape, generator=generator).to(model.device, dtype)
        if name.endswith("mask"):
            pair = torch.ones_like(pair, dtype=torch.long)
        for key, batch in zip((name, f"negative_{name}"), pair, strict=True):
            arguments[key] = list(batch) if family.lists_captions else batch
    return arguments
