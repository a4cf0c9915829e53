"""The whole stack in each format: memory, drift and speed."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from narrowlab.bench import layers, memory
from narrowlab.bench.error import relative_error
from narrowlab.bench.executed import Forward, compiled, eager
from narrowlab.bench.runner import Checked, Entry, Workload, Wrong
from narrowlab.bench.timing import Copies
from narrowlab.formats.registry import AnyFormat
from narrowlab.nn.storage import resident_bytes
from narrowlab.studies.vram_drift import stack
from narrowlab.studies.vram_drift.parameters import Parameters


@dataclass
class Contender:
    format: AnyFormat | None
    copies: Copies[nn.Module]
    # Errors compound through a stack, so kernels are judged on one of its layers.
    layer_check: layers.LayerCheck
    shared: Checked  # what all its rows have in common
    compiled_block: Forward


class WholeStack:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.device = parameters, parameters.torch_device
        self.dense = stack.build(
            parameters.blocks, parameters.dim, parameters.seed, self.device, parameters.torch_dtype
        )
        self.inputs = {kind: self._draw(1, gain) for kind, gain in parameters.inputs.items()}
        self.x, self.upstream = self.inputs["gaussian"], self._draw(2, 0)
        self.x_copies, self.upstream_copies = Copies(self.x.clone), Copies(self.upstream.clone)
        self.dense_output = self.dense(self.x)
        self.dense_gradient = layers.input_gradient(eager, self.dense, self.x, self.upstream)
        self.contenders: dict[str, Contender] = {}

    def check(self, entry: Entry) -> Checked:
        if entry.contender not in self.contenders:
            self.contenders[entry.contender] = self._convert(entry.contender)
        contender, is_training = self.contenders[entry.contender], entry.mode["pass"] != "inference"
        if is_training:
            contender.layer_check.training(self.x, self.upstream)
        block, error = self._verify(
            entry, self.dense_gradient if is_training else self.dense_output
        )

        held = resident_bytes(contender.copies[0]) + self.x.nbytes * (1 + is_training)
        peak = held + memory.extra_peak_bytes(self._call(entry, block, 0), self.device)
        metrics = {"gradient_error" if is_training else "rel_error": error, "peak_bytes": peak}
        checked = replace(contender.shared, metrics=contender.shared.metrics | metrics)
        if is_training or entry.mode["compiled"]:
            checked.series = {}
        if entry.timed:
            weights = sum(weight.numel() for weight in self.dense.parameters() if weight.ndim == 2)
            flops = layers.product_flops(contender.format, 2.0 * len(self.x) * weights, is_training)
            checked.workload = Workload(
                partial(self._call, entry, block), held, self.x.nbytes, flops
            )
        return checked

    def _convert(self, name: str) -> Contender:
        format, model = self.parameters.contenders.get(name), deepcopy(self.dense)
        sample = self.dense.get_submodule("0.a")
        assert isinstance(sample, nn.Linear)
        layers.converted(sample, format)  # one-time allocations are not the conversion's
        convert = partial(layers.convert_all, model, format)
        convert_bytes = memory.extra_peak_bytes(convert, self.device)
        layer_check = layers.LayerCheck(sample, model.get_submodule("0.a"), format)
        shared = layer_check.inference(self.x)
        shared.metrics = {
            "resident_bytes": resident_bytes(model),
            "convert_extra_bytes": convert_bytes,
        }
        shared.series = {f"drift_{kind}": self._drift(model, x) for kind, x in self.inputs.items()}
        shared.flags = [] if memory.is_exact(self.device) else [memory.SAMPLED]
        if format and not any(shared.series["drift_gaussian"]):
            raise RuntimeError("the conversion changed nothing")
        copies = layers.copies_of(model, self.dense, format)
        return Contender(format, copies, layer_check, shared, compiled())

    def _verify(self, entry: Entry, expected: Tensor) -> tuple[Forward, float]:
        """The way to run a block in this entry, and the error of the stack run that way."""
        contender = self.contenders[entry.contender]
        eager_error = relative_error(self._call(entry, eager, 0)(), expected)
        if not entry.mode["compiled"]:
            return eager, eager_error
        with layers.library_limits(contender.format, "whole-graph compilation"):
            error = relative_error(self._call(entry, contender.compiled_block, 0)(), expected)
        # Fusion moves roundings, and with them codes, so the two need only be equally good.
        if not error <= 1.25 * eager_error + layers.KERNEL_TOLERANCE * self.parameters.blocks**0.5:
            raise Wrong(f"compiled, its error is {error:.3g} against {eager_error:.3g} eagerly")
        return contender.compiled_block, error

    def _call(self, entry: Entry, block: Forward, copy: int) -> Callable[[], Tensor]:
        model, x = self.contenders[entry.contender].copies[copy], self.x_copies[copy]
        forward = stack.blockwise(block, checkpointed=entry.mode["pass"] == "checkpointed")
        if entry.mode["pass"] == "inference":
            return partial(layers.inference, forward, model, x)
        return partial(layers.input_gradient, forward, model, x, self.upstream_copies[copy])

    def _drift(self, model: nn.Module, x: Tensor) -> list[float]:
        """The distance of the hidden state from the dense stack's, after each block."""
        h, exact, drift = x, x, []
        for block, dense in zip(model.children(), self.dense.children(), strict=True):
            h, exact = layers.inference(eager, block, h), dense(exact)
            drift.append(float(f"{relative_error(h, exact):.4g}"))
        return drift

    def _draw(self, seed_offset: int, outliers: int) -> Tensor:
        options = self.parameters
        generator = torch.Generator().manual_seed(options.seed + seed_offset)
        return options.place(
            layers.gaussian_tokens(options.tokens, options.dim, generator, outliers)
        )
