"""Each contender's denoiser: checked on one step, then timed and judged on whole images."""

import math
import re
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from narrowlab.bench import layers, memory
from narrowlab.bench.images import Judge, contact_sheet
from narrowlab.bench.pipelines import variants
from narrowlab.bench.pipelines.preflight import Setup
from narrowlab.bench.pipelines.sampler import Sampler
from narrowlab.bench.pipelines.step import Step
from narrowlab.bench.runner import Checked, Entry, Stopwatch, Wrong
from narrowlab.formats.registry import AnyFormat
from narrowlab.nn.dense import shape_of
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops.dispatch import trace
from narrowlab.results.schema import FUSED, UNRELATED

# What a 16-bit model's own rounding adds for each layer. It grows as the root of their number.
ROUNDING = 2**-9
LEAST_TOLERANCE = 2**-6  # a block rounds some twenty times


@dataclass
class Contender:
    format: AnyFormat | None
    model: nn.Module
    shared: Checked  # what all its rows have in common


class Bench:
    def __init__(self, setup: Setup) -> None:
        self.parameters, self.layers = setup.parameters, setup.layers
        self.sampler = Sampler(setup)
        self.dense, self.device = self.sampler.dense, self.sampler.device
        self.step = Step(self.sampler)
        self.contenders: dict[str, Contender] = {}

    def check(self, entry: Entry) -> Checked:
        contender = self._contender(entry.contender)
        if entry.passes:
            return self._timed(contender, bool(entry.mode["compiled"]))
        return self._judged(entry.contender, contender)

    def _contender(self, name: str) -> Contender:
        if name not in self.contenders:
            if name.endswith(FUSED) and name not in self.parameters.contenders:
                self.contenders[name] = self._fuse(self._contender(name.removesuffix(FUSED)))
            else:
                self.contenders[name] = self._convert(self.parameters.contenders.get(name))
        return self.contenders[name]

    def _convert(self, format: AnyFormat | None) -> Contender:
        model = variants.converted(self.dense, format, self.layers) if format else self.dense
        shared, error = self._check_a_layer(model, format), self.step.error(model)
        if not math.isfinite(error):
            raise Wrong("its step gives NaN or infinity")
        if format and error == 0:
            raise RuntimeError("the conversion changed nothing")
        weights = sum(self._weights(name) for name in self.layers) if format else 0
        shared.metrics = {
            "rel_error": error,
            "resident_bytes": resident_bytes(model),
            "converted_share": weights / sum(one.numel() for one in self.dense.parameters()),
        }
        return Contender(format, model, shared)

    def _check_a_layer(self, model: nn.Module, format: AnyFormat | None) -> Checked:
        """Errors compound through a model, so kernels are judged on its busiest linear layer."""
        checked = Checked("")
        if self._linears:
            name = max(self._linears, key=self._linears.__getitem__)
            dense = self.dense.get_submodule(name)
            assert isinstance(dense, nn.Linear)
            tokens = max(1, self._linears[name] // (2 * self._weights(name)))
            generator = torch.Generator().manual_seed(self.parameters.seed)
            x = layers.gaussian_tokens(tokens, dense.in_features, generator, 0).to(dense.weight)
            checked = layers.LayerCheck(dense, model.get_submodule(name), format).inference(x)
        if format and len(self._linears) < len(self.layers):
            checked.impl = f"{checked.impl}; convolutions decoded on each call".lstrip("; ")
        return checked

    def _fuse(self, plain: Contender) -> Contender:
        model = variants.fused(plain.model)
        with trace() as ran:
            error = self._as_good(plain, model, "fused")
        series = self.step.block_errors(plain.model, model)
        for moved, allowed in zip(*series.values(), strict=True):
            if not moved <= allowed + LEAST_TOLERANCE:
                raise Wrong(f"fusing moves a block by {moved:.3g}, and its format by {allowed:.3g}")
        metrics = plain.shared.metrics | {"rel_error": error}
        shared = Checked(str(ran), ran.emulated or plain.shared.emulated, metrics, series)
        return Contender(plain.format, model, shared)

    def _as_good(self, plain: Contender, model: nn.Module, how: str) -> float:
        """The error of `model`. Fusion moves roundings, so it need only be as good as `plain`."""
        error, before = self.step.error(model), plain.shared.metrics["rel_error"]
        rounding = max(ROUNDING * len(self.layers) ** 0.5, LEAST_TOLERANCE)
        if not error <= 1.25 * before + rounding:
            raise Wrong(f"{how}, a step's error is {error:.3g}, against {before:.3g} otherwise")
        return error

    def _timed(self, contender: Contender, is_compiled: bool) -> Checked:
        model, metrics = contender.model, dict(contender.shared.metrics)
        if is_compiled:
            model = variants.compiled(model)
            with layers.library_limits(contender.format, "whole-graph compilation"):
                metrics["rel_error"] = self._as_good(contender, model, "compiled")
        for name, call, held in (
            ("peak_bytes", self.step, 0),
            ("image_peak_bytes", self.sampler.one_image, self.sampler.other_bytes),
        ):
            extra = memory.extra_peak_bytes(partial(call, model), self.device)
            metrics[name] = metrics["resident_bytes"] + held + extra
        return replace(
            contender.shared,
            metrics=metrics,
            series={} if is_compiled else contender.shared.series,
            flags=[] if memory.is_exact(self.device) else [memory.SAMPLED],
            workload=Stopwatch(partial(self.sampler.time_us, model), self._flops(contender.format)),
        )

    def _flops(self, format: AnyFormat | None) -> dict[str, dict[int, float]]:
        """The denoiser's alone, so an image's floor leaves out the text encoder and the VAE."""
        narrow = sum(self._linears.values())
        step = layers.product_flops(format, narrow, False)
        step[16] = step.get(16, 0) + self.step.flops - narrow
        image = {bits: flops * self.step.per_image for bits, flops in step.items()}
        return {"step": step, "image": image}

    def _judged(self, name: str, contender: Contender) -> Checked:
        if contender.model is self.dense and name != UNRELATED:
            images = self._reference
        else:
            images = self.sampler.all_images(contender.model, other_noise=name == UNRELATED)
        files = {_file_name(name): contact_sheet(images)}
        return replace(contender.shared, **self._judge(images)._asdict(), files=files)

    @cached_property
    def _reference(self) -> Tensor:
        return self.sampler.all_images(self.dense)

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._reference)

    @cached_property
    def _linears(self) -> dict[str, int]:
        """The converted layers that multiply in their format, with their flops in a step."""
        return {
            name: self.step.module_flops.get(name, 0)
            for name in self.layers
            if isinstance(self.dense.get_submodule(name), nn.Linear)
        }

    def _weights(self, layer: str) -> int:
        n, k = shape_of(self.dense.get_submodule(layer))
        return n * k


def _file_name(contender: str) -> str:
    """A researcher's format can have any name, and two must not share a file."""
    if re.fullmatch(r"[a-z0-9_][a-z0-9_ ]{0,63}", contender):
        return contender.replace(" ", "-") + ".png"
    return f"format.{zlib.crc32(contender.encode()):08x}.png"
