"""The pipeline's first call of its denoiser, kept so that any variant can repeat it."""

import math
from contextlib import ExitStack, suppress
from copy import copy, deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from narrowlab.bench import layers
from narrowlab.bench.error import offset_in, relative_error, rounding_of
from narrowlab.bench.pipelines import timing
from narrowlab.bench.pipelines.preflight import Setup
from narrowlab.bench.pipelines.sampler import Sampler
from narrowlab.bench.pipelines.variants import Variant, repeated_blocks, with_lora
from narrowlab.bench.runner import Checked
from narrowlab.formats.registry import AnyFormat
from narrowlab.nn.dense import shape_of

BLOCK_ERRORS = ("block_fusion_error", "block_format_error", "block_rounding")
Errors = tuple[float, float, float]  # those three


class Recorded(Exception):
    """Ends a pipeline's call at its first step."""


class Step:
    def __init__(self, setup: Setup) -> None:
        self.sampler = sampler = Sampler(setup)
        self.parameters, self.layers = setup.parameters, setup.layers
        self.dense, self.per_image = sampler.dense, 0
        with (
            self.dense.register_forward_pre_hook(self._record, with_kwargs=True),
            suppress(Recorded),
        ):
            sampler.one_image(self.dense)
        self.expected = self(self.dense)
        self.bias = self._output_bias()
        with FlopCounterMode(display=False) as counter:
            self(self.dense)
        self.total_flops = counter.get_total_flops()
        every_op = counter.get_flop_counts()["Global"].items()
        self.attention_flops = sum(flops for op, flops in every_op if "attention" in str(op))
        counted = {
            name.partition(".")[2]: sum(by_op.values())
            for name, by_op in counter.get_flop_counts().items()
        }
        modules = {name: self.dense.get_submodule(name) for name in self.layers}
        # The converted layers that multiply in their format, with their flops in a step.
        self.linears = {
            name: counted.get(name, 0)
            for name, one in modules.items()
            if isinstance(one, nn.Linear)
        }
        weights = sum(math.prod(shape_of(one)) for one in modules.values())
        self.converted_share = weights / sum(one.numel() for one in self.dense.parameters())

    @torch.no_grad()
    def __call__(self, denoiser: nn.Module) -> Tensor:
        return torch.cat(_streams(denoiser(*self.args, **self.kwargs)))

    def error(self, denoiser: nn.Module) -> float:
        return relative_error(self(denoiser), self.expected, self.bias)

    def with_lora(self, rank: int) -> Self:
        """The same step of the dense model under an adapter, which adapted variants answer to."""
        adapted = copy(self)
        adapted.dense = with_lora(self.dense, rank)
        adapted.expected = self(adapted.dense)
        return adapted

    def time_us(self, denoiser: nn.Module) -> dict[str, float]:
        """An image and its median step. With `steps_only`, the median of repeats of this one."""
        if not self.parameters.steps_only:
            return self.sampler.time_us(denoiser)
        return {"step": timing.time_us(self._repeat, denoiser, self.sampler.device)[1]}

    def flops(self, variant: Variant) -> dict[str, dict[int, float]]:
        """The denoiser's alone, so an image's floor leaves out the text encoder and the VAE."""
        step = layers.product_flops(variant.format, narrow := sum(self.linears.values()), False)
        attention = self.attention_flops * variant.attention
        step[8] = step.get(8, 0) + attention
        step[16] = step.get(16, 0) + self.total_flops - narrow - attention
        return {"step": step, "image": {bits: one * self.per_image for bits, one in step.items()}}

    def check_a_layer(self, denoiser: nn.Module, format: AnyFormat | None) -> Checked:
        """The busiest linear one, on as many Gaussian tokens as it gets in a step."""
        checked = Checked("")
        if self.linears:
            dense = self.dense.get_submodule(
                name := max(self.linears, key=self.linears.__getitem__)
            )
            assert isinstance(dense, nn.Linear)
            tokens = max(1, self.linears[name] // (2 * dense.weight.numel()))
            generator = torch.Generator(self.sampler.device).manual_seed(self.parameters.seed)
            x = dense.weight.new_empty(tokens, dense.in_features).normal_(generator=generator)
            checked = layers.LayerCheck(dense, denoiser.get_submodule(name), format).inference(x)
        if format and len(self.linears) < len(self.layers):
            checked.impl = f"{checked.impl}; convolutions decoded on each call".lstrip("; ")
        return checked

    def block_errors(self, unfused: nn.Module, fused: nn.Module) -> dict[str, list[float]]:
        """For each block on the dense model's own input: what fusing changes, and the format.

        Both are relative to what the block adds to its input. The third is what rounding explains.
        Of two streams the worse counts, since a short text would vanish beside an image.
        """
        errors: dict[str, list[float]] = {name: [] for name in BLOCK_ERRORS}

        def compare(name: str, dense: nn.Module, args: Any, kwargs: Any, exact: Any) -> None:
            # Not through their hooks, since the unfused model may be the dense one.
            blocks = unfused.get_submodule(name), fused.get_submodule(name)
            outputs = exact, *(block.forward(*args, **kwargs) for block in blocks)
            parts = [dense, *_streams((args, kwargs))]
            streams = zip(*map(_streams, outputs), strict=True)
            worst = max((_stream_errors(parts, *one) for one in streams), key=_excess)
            for series, value in zip(errors.values(), worst, strict=True):
                series.append(float(f"{value:.3g}"))

        with ExitStack() as hooks:
            for name, block in repeated_blocks(self.dense, "to check").items():
                hook = partial(compare, name)
                hooks.enter_context(block.register_forward_hook(hook, with_kwargs=True))
            self(self.dense)
        return errors

    def _output_bias(self) -> Tensor | None:
        """The output when the last layer gives its bias alone, however it is reshaped after."""
        kinds, called = (nn.Linear, nn.Conv2d), list[Any]()
        with ExitStack() as hooks:
            for layer in (one for one in self.dense.modules() if isinstance(one, kinds)):
                hooks.enter_context(layer.register_forward_hook(lambda one, *_: called.append(one)))
            self(self.dense)
        if not called or called[-1].bias is None:
            return None
        with called[-1].register_forward_pre_hook(lambda _, args: torch.zeros_like(args[0])):
            bias = self(self.dense)
        return bias if relative_error(bias, self.expected) < 1 else None

    def _record(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.per_image:
            self.args, self.kwargs = deepcopy((args, kwargs))
        self.per_image += 1
        if self.parameters.steps_only:
            raise Recorded

    def _repeat(self, denoiser: nn.Module) -> None:
        for _ in range(self.parameters.steps):
            self(denoiser)


def _streams(value: Any) -> list[Tensor]:
    return [leaf.flatten() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _stream_errors(parts: list[Any], exact: Tensor, plain: Tensor, quick: Tensor) -> Errors:
    residual = offset_in(exact, parts)
    rounding = rounding_of(residual, exact, torch.finfo(exact.dtype).eps)  # of two sums
    return relative_error(quick, plain, residual), relative_error(plain, exact, residual), rounding


def _excess(errors: Errors) -> float:
    moved, allowed, rounding = errors
    return math.inf if math.isnan(moved) else moved - allowed - rounding
