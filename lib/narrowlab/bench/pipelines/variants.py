"""Variants of a denoiser, which itself is never changed."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from narrowlab.bench import executed
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines.parameters import Parameters
from narrowlab.bench.runner import Skipped
from narrowlab.convert.quantize import convert_layer
from narrowlab.formats.libraries import Library, why_unavailable
from narrowlab.formats.registry import AnyFormat
from narrowlab.integrations.attention import MIN_TOKENS, quantize_attention
from narrowlab.integrations.fusion import fuse
from narrowlab.nn.convolution import has_matrix
from narrowlab.nn.dense import is_linear, shape_of, weight_of, why_not_plain

FALLBACKS = r".*(unfused|unquantized|stays dense)"  # in the warnings of fusing and of attention


class Variant(NamedTuple):
    format: AnyFormat | None = None
    fused: bool = False
    attention: bool = False  # in 8 bits
    lora: int = 0  # its rank


def shared_layers(model: nn.Module, parameters: Parameters) -> list[str]:
    """The layers that all the formats can take, so that each converts the same ones."""
    shapes = {
        name: shape_of(layer)
        for name, layer in model.named_modules()
        if has_matrix(layer, parameters.convolutions) and not why_not_plain(layer)
    }
    if not (names := [name for name in shapes if min(shapes[name]) >= parameters.min_features]):
        widest = max(map(min, shapes.values()), default=0)
        raise ParameterError(f"min_features: no layer is that wide; try {widest} or less")
    for format in parameters.formats:
        # One that takes none of them is skipped, and must not leave the others with nothing.
        names = [name for name in names if not format.why_not(shapes[name])] or names
    return names


def twin(model: nn.Module) -> nn.Module:
    """New modules that hold the same tensors."""
    return deepcopy(model, {id(one): one for one in (*model.parameters(), *model.buffers())})


def converted(dense: nn.Module, format: AnyFormat, names: list[str]) -> nn.Module:
    model = twin(dense)
    layers = [model.get_submodule(name) for name in names]
    reasons = [format.why_not(shape_of(layer)) for layer in layers]
    if isinstance(format, Library):
        weight = weight_of(layers[0])
        reasons.append(why_unavailable(format, weight.device, weight.dtype))
    if reason := next(filter(None, reasons), None):
        raise Skipped(reason)
    for layer in layers:
        convert_layer(layer, format)
    return model


def fused(model: nn.Module) -> nn.Module:
    return fuse(twin(model))


def with_8_bit_attention(model: nn.Module) -> nn.Module:
    try:
        with redirect_stdout(io.StringIO()):  # where it lists the layers
            return quantize_attention(twin(model), min_tokens=MIN_TOKENS)
    except ValueError as error:
        raise Skipped(str(error)) from None


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    """An unmerged adapter on every linear layer of the blocks, the same one in any format."""
    import peft

    blocks = repeated_blocks(model, "to adapt")
    layers = (one for name, block in blocks.items() for one in block.named_modules(prefix=name))
    targets = [name for name, layer in layers if is_linear(layer)]
    config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
    config.lora_alpha = max(rank // 4, 1)  # an update of about a seventh of a random weight
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(rank)  # PEFT draws on the CPU
        return peft.inject_adapter_in_model(config, twin(model)).eval().requires_grad_(False)


@contextmanager
def no_fallback() -> Iterator[None]:
    """Skips a contender whose blocks would run unfused, or whose attention would stay dense."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", FALLBACKS, UserWarning)
        try:
            yield
        except UserWarning as warning:
            raise Skipped(str(warning)) from None


def repeated_blocks(model: nn.Module, purpose: str) -> dict[str, nn.Module]:
    kinds = getattr(model, "_repeated_blocks", None) or ()
    blocks = {name: one for name, one in model.named_modules() if type(one).__name__ in kinds}
    if not blocks:
        raise Skipped(f"{type(model).__name__} names no repeated blocks {purpose}")
    return blocks


def compiled(model: nn.Module) -> nn.Module:
    """Each repeated block is one graph, as with diffusers' `compile_repeated_blocks`.

    That method would let contenders share their guards and their limit on recompiles.
    """
    blocks = repeated_blocks(model := twin(model), "to compile")
    graph = executed.compiled()

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return graph(_apply, (type(block).forward, (block, *args), kwargs))

    for block in blocks.values():
        block.forward = partial(forward, block)
    return model


def _apply(call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> Any:
    function, args, kwargs = call
    return function(*args, **kwargs)
