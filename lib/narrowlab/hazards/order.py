"""Adapter, quantize, offload, fuse, merge, save and load, in any order.

Each step gives the dense model's result within the format's error, or is refused with a message
that names the right order, and then changes nothing.
"""

import random
import re
import tempfile
import warnings
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.bench.error import relative_error
from narrowlab.convert.checkpoint import load, save
from narrowlab.convert.quantize import quantize
from narrowlab.hazards.subject import Subject, expect, expect_close, expect_small, require
from narrowlab.integrations.fusion import fuse
from narrowlab.integrations.peft import merge_lora
from narrowlab.nn.quantized import Quantized

STEPS = ("adapter", "quantize", "offload", "fuse", "merge", "save", "load")
# Offloading ends most of what can be done, so it is drawn late more often.
LATENESS = {"offload": 0.25, "quantize": -0.2}
NAMES_AN_ORDER = re.compile(r"\b(before|after|first)\b")
SLACK = 2.0  # over the error of quantizing alone: a merge and a fusion each round once more


def orders(subject: Subject, seeds: range = range(4)) -> str:
    outcomes = tally(subject, seeds)
    refused = sum(count for (_, is_done), count in outcomes.items() if not is_done)
    return f"{len(seeds)} random orders; {refused} of {outcomes.total()} steps were rightly refused"


def tally(subject: Subject, seeds: range) -> Counter[tuple[str, bool]]:
    """How often each step was done, and how often refused, once the model was quantized."""
    require("accelerate", "diffusers", "peft", "transformers")
    outcomes: Counter[tuple[str, bool]] = Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        bench = _Bench(subject, Path(folder, "model.safetensors"))
        for seed in seeds:
            draw = random.Random(seed)
            steps = sorted(STEPS, key=lambda step: draw.random() + LATENESS.get(step, 0))
            first, second = sorted(map(steps.index, ("adapter", "merge")))
            steps[first], steps[second] = "adapter", "merge"  # the other way, there is no merge
            with torch.no_grad():
                outcomes.update(_Run(bench, draw).follow(steps))
    return outcomes


class _Bench:
    """The dense model, what it gives with and without the adapter, and the error to allow."""

    def __init__(self, subject: Subject, file: Path) -> None:
        from narrowlab.hazards import mixed

        self.subject, self.file, self.targets = subject, file, mixed.ADAPTED
        self.dense: Any = mixed.Mixed().to(subject.device)
        self.x = subject.random(1, mixed.TOKENS, 3 * mixed.WIDTH // 2, dtype=torch.float32)
        adapted = self.adapt(deepcopy(self.dense))
        quantized = self.quantize(deepcopy(self.dense))
        with torch.no_grad():
            self.expected = {False: self.dense(self.x), True: adapted(self.x)}
            found = quantized(self.x)
        self.allowed = {
            key: SLACK * relative_error(one, self.expected[False][key]) + 0.005  # for TF32
            for key, one in found.items()
        }

    def quantize(self, model: nn.Module) -> Any:
        return quantize(model, self.subject.format, convolutions=True)

    def adapt(self, model: nn.Module) -> Any:
        """The same adapter each time, whose update is about as large as the weights."""
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=self.targets), model)
        generator = torch.Generator().manual_seed(1)
        for name, one in model.named_parameters():
            if "lora_" in name:
                one.detach().copy_(0.12 * torch.randn(one.shape, generator=generator, device="cpu"))
        return model.eval()


class _Run:
    """One model, and what has been done to it."""

    def __init__(self, bench: _Bench, draw: random.Random) -> None:
        self.bench, self.draw, self.model = bench, draw, deepcopy(bench.dense)
        self.has_update = self.has_adapter = self.is_offloaded = False
        self.saved = False, False, False  # whether the file has the update, the adapter, and QKV
        save(bench.dense, bench.file)

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(one, Quantized) for one in self.model.modules())

    def follow(self, steps: list[str]) -> list[tuple[str, bool]]:
        outcomes = []
        for index, step in enumerate(steps):
            self.bench.subject.trying = ", ".join(steps[: index + 1])
            if step == "merge" and not self.has_adapter:  # it was refused, or another was loaded
                continue
            if self.is_offloaded and not self.is_quantized and step != "quantize":
                continue  # what other libraries make of an offloaded dense model is their affair
            is_done = self._attempt(step)
            if self.is_quantized or step == "quantize":
                outcomes.append((step, is_done))
            if self.is_quantized:
                expected = self.bench.expected[self.has_update]
                for key, found in self.model(self.bench.x).items():
                    self.bench.subject.trying = f"{key} after {', '.join(steps[: index + 1])}"
                    expect_small(relative_error(found, expected[key]), self.bench.allowed[key])
        return outcomes

    def _attempt(self, step: str) -> bool:
        layers, outputs = repr(self.model), self.model(self.bench.x)
        try:
            getattr(self, step)()
        except (ValueError, RuntimeError) as error:
            expect(NAMES_AN_ORDER.search(str(error)), f"the refusal names no order: {error}")
            expect(repr(self.model) == layers, f"it was refused halfway: {error}")
            for key, found in self.model(self.bench.x).items():
                expect_close(found, outputs[key], 1e-4)
            return False
        return True

    def adapter(self) -> None:
        self.bench.adapt(self.model)
        self.has_update = self.has_adapter = True

    def quantize(self) -> None:
        self.bench.quantize(self.model)

    def offload(self) -> None:
        from accelerate import cpu_offload

        cpu_offload(self.model, self.bench.x.device, offload_buffers=self.draw.random() < 0.5)
        self.is_offloaded = True

    def fuse(self) -> None:
        self.model.fuse_qkv_projections()
        fuse(self.model)

    def merge(self) -> None:
        merge_lora(self.model)
        self.has_adapter = False

    def save(self) -> None:
        save(self.model, self.bench.file)
        self.saved = self.has_update, self.has_adapter, self.model.attention.fused_projections

    def load(self) -> None:
        """Into the model as it is, or into a skeleton that is built as the saved model was."""
        model, (has_update, has_adapter, is_fused) = self.model, self.saved
        if self.draw.random() < 0.5:
            model = deepcopy(self.bench.dense)
            model = self.bench.adapt(model) if has_adapter else model
            if is_fused:
                model.fuse_qkv_projections()
        load(model, self.bench.file, formats=[self.bench.subject.format])
        self.is_offloaded &= model is self.model
        self.model, self.has_update, self.has_adapter = model, has_update, has_adapter
