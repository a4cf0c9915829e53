"""Turning the blocks of known models into ones that run on our kernels."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import TypeVar

from torch import nn

from narrowlab.convert.planning import expect_module
from narrowlab.integrations.fusion.block import Fused
from narrowlab.nn.dense import is_linear
from narrowlab.nn.forwards import is_replaced, swap_class
from narrowlab.results.wording import few

__all__ = ["fusable_blocks", "fuse"]

Model = TypeVar("Model", bound=nn.Module)

# Each class of diffusers or transformers, with the module here that has a `Fused` one of its name.
FUSED_BLOCKS = {
    "FluxSingleTransformerBlock": "flux",
    "FluxTransformerBlock": "flux",
    "Flux2SingleTransformerBlock": "flux2",
    "Flux2TransformerBlock": "flux2",
    "QwenImageTransformerBlock": "qwenimage",
    "WanTransformerBlock": "wan",
    "ZImageTransformerBlock": "zimage",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def fuse(model: Model) -> Model:
    """Make the known blocks of `model` run fused, in place, and return it.

    A language model is one block, and it is its `generate` that becomes fast.
    Weights and their names stay as they are, so this goes before or after `quantize` and `load`.
    Any other block is left alone, and listed in a warning.
    """
    expect_module(model)
    blocks, left = dict(_blocks(model, "")), defaultdict(list)
    if not blocks:
        raise ValueError(
            f"{type(model).__name__} has no blocks to fuse; it knows {', '.join(FUSED_BLOCKS)}"
        )
    for name, block in blocks.items():
        if reason := _why_not(block):
            left[reason].append(name or type(block).__name__)
        elif kind := _fused_class(block):
            swap_class(block, kind)
    if left:
        listed = "; ".join(f"{few(names)} ({reason})" for reason, names in left.items())
        warnings.warn(f"left unfused: {listed}", stacklevel=2)
    return model


def fusable_blocks(model: nn.Module) -> dict[str, nn.Module]:
    return {name: block for name, block in _blocks(model, "") if not _why_not(block)}


def _blocks(
    module: nn.Module, path: str, is_listed: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """The known blocks, and the other members of a ModuleList that hold several linear layers."""
    holds_known = any(type(part).__name__ in FUSED_BLOCKS for part in module.modules())
    is_unknown = is_listed and not holds_known and sum(map(is_linear, module.modules())) > 1
    if is_unknown or type(module).__name__ in FUSED_BLOCKS:
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _blocks(child, f"{path}.{name}".lstrip("."), type(module) is nn.ModuleList)


def _fused_class(block: nn.Module) -> type[Fused] | None:
    """None for a subclass too, whose forward may be anything."""
    name = type(block).__name__
    if name not in FUSED_BLOCKS:
        return None
    kind = getattr(import_module(f"{__name__}.{FUSED_BLOCKS[name]}"), name)
    return kind if type(block) in (kind, *kind.__bases__) else None


def _why_not(block: nn.Module) -> str | None:
    if not (kind := _fused_class(block)):
        return f"{type(block).__name__} is not a known block"
    if is_replaced(block):
        return "its forward has been replaced"
    return kind.why_not(block)
