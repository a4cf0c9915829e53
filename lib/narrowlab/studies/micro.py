"""What does one linear layer gain?"""

from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator
from torch import nn

from narrowlab.bench import layers, memory, parameters
from narrowlab.bench.executed import Forward, compiled, eager
from narrowlab.bench.parameters import Flag, parsing
from narrowlab.bench.runner import Case, Checked, Entry, Workload, run_study
from narrowlab.bench.timing import CACHE_MULTIPLE, Call, Copies
from narrowlab.nn.storage import resident_bytes
from narrowlab.results.schema import CONTROL
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]

Problem = tuple[int, int, int]  # M, K, N

SETS: dict[str, list[Problem]] = {
    "dit": [(4096, 3072, 3072), (4096, 3072, 12288), (4096, 12288, 3072), (1024, 3072, 12288)],
    "zimage": [(4128, 3840, 3840), (4128, 3840, 10240), (4128, 10240, 3840)],
    "smoke": [(64, 256, 256), (64, 256, 512)],  # small, since bf16 is very slow on an AVX2 CPU
}
INT8_BACKWARD = "+backward=int8"
DEFAULT_M = {"full": 4096, "smoke": 64}  # for a K×N pair when M is not given


class Parameters(parameters.WithFormats):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {
            "shapes": "dit",
            "formats": f"convrot8 convrot8{INT8_BACKWARD} convrotint4 convrot4 "
            "fp8 fp8_row nvfp4_cutlass nvfp4_triton",
            "compile": True,
            "iterations": 30,
        },
        "smoke": {
            "shapes": "smoke",
            "formats": "convrot8 int8 qfloat8",
            "compile": False,
            "iterations": 15,
        },
    }

    M: Annotated[list[int] | None, BeforeValidator(parsing.sizes)] = None
    shapes: Annotated[
        list[str | tuple[int, ...]],
        BeforeValidator(lambda value: parsing.shapes(value, SETS, "M×K×N")),
    ]
    train: Flag = True

    @property
    def problems(self) -> list[Problem]:
        """A given M replaces that of every shape."""
        listed = [
            one
            for shape in self.shapes
            for one in (SETS[shape] if isinstance(shape, str) else [shape])
        ]
        found = [
            (m, shape[-2], shape[-1])
            for shape in listed
            for m in self.M or [shape[0] if len(shape) == 3 else DEFAULT_M[self.preset]]
        ]
        return list(dict.fromkeys(found))

    def check_fit(self, memory_bytes: int) -> None:
        for m, k, n in self.problems:
            if (needed := self._bytes_needed(m, k, n)) <= memory_bytes:
                continue
            fits = [2**power for power in range(m.bit_length())]
            fits = [rows for rows in fits if self._bytes_needed(rows, k, n) <= memory_bytes]
            name, hint = ("M", f"M={fits[-1]}") if fits else ("shapes", f"less than {k}×{n}")
            raise self.too_large(name, needed, memory_bytes, hint)

    def _bytes_needed(self, m: int, k: int, n: int) -> int:
        """A low estimate: every contender's weight, and the fp32 tensors that checks work with."""
        weights = n * k * (len(self.contenders) + 3 * self.torch_dtype.itemsize + 8)
        rotation = CACHE_MULTIPLE * self.capacity.cache_bytes * len(self.contenders)
        return weights + rotation + m * (k + n) * (3 * self.torch_dtype.itemsize + 8)


def run(parameters: Parameters) -> Report:
    entries = [
        Entry(name, {"pass": kind, "compiled": is_compiled})
        for name in parameters.contenders
        for kind in _passes(name, parameters)
        for is_compiled in [False, True][: 1 + parameters.compile]
    ]
    entries.append(Entry(CONTROL, entries[0].mode))
    cases = [
        Case({"M": m, "K": k, "N": n}, parameters, entries, partial(OneLayer, parameters, m, k, n))
        for m, k, n in parameters.problems
    ]
    return run_study("micro", parameters, cases)


def _passes(name: str, parameters: Parameters) -> list[str]:
    """A format that differs from another in its backward pass alone is entered only for that."""
    if not parameters.train:
        return ["inference"]
    is_twin = (
        name.endswith(INT8_BACKWARD) and name.removesuffix(INT8_BACKWARD) in parameters.contenders
    )
    return ["training"] if is_twin else ["inference", "training"]


class OneLayer:
    def __init__(self, parameters: Parameters, m: int, k: int, n: int) -> None:
        self.formats, self.flops = parameters.contenders, 2.0 * m * n * k
        weight, x = layers.gaussian_case(m, k, n, parameters.seed)
        # Random, since the ones of `sum().backward()` would quantize perfectly.
        upstream = torch.randn(m, n, generator=torch.Generator().manual_seed(parameters.seed + 1))
        weight, self.x, self.upstream = map(parameters.place, (weight, x, upstream))
        self.dense = layers.frozen_linear(weight)
        self.layer_copies: dict[str, Copies[nn.Module]] = {}
        self.x_copies, self.upstream_copies = Copies(self.x.clone), Copies(self.upstream.clone)

    def check(self, entry: Entry) -> Checked:
        format, is_training = self.formats.get(entry.contender), entry.mode["pass"] == "training"
        if entry.contender not in self.layer_copies:
            first = layers.converted(self.dense, format)
            self.layer_copies[entry.contender] = layers.copies_of(first, self.dense, format)
        layer = self.layer_copies[entry.contender][0]
        check = layers.LayerCheck(self.dense, layer, format)

        def verify(forward: Forward) -> Checked:
            checked = check.inference(self.x, eager if is_training else forward)
            if is_training:
                checked.metrics["gradient_error"] = check.training(self.x, self.upstream, forward)
            return checked

        forward: Forward = eager
        checked = verify(forward)  # first eagerly: what fails here is not worth compiling
        if entry.mode["compiled"]:
            with layers.library_limits(format, "whole-graph compilation"):
                checked = verify(forward := compiled())

        if memory.is_exact(device := self.x.device):
            call = self._call(entry, forward, 0)
            checked.metrics["call_bytes"] = memory.extra_peak_bytes(call, device)
        x_bytes, y_bytes = self.x.nbytes, self.upstream.nbytes
        checked.workload = Workload(
            partial(self._call, entry, forward),
            bytes_read=resident_bytes(layer) + x_bytes + y_bytes * is_training,
            bytes_written=y_bytes + x_bytes * is_training,
            flops=layers.product_flops(format, self.flops, is_training),
        )
        return checked

    def _call(self, entry: Entry, forward: Forward, copy: int) -> Call:
        layer, x = self.layer_copies[entry.contender][copy], self.x_copies[copy]
        if entry.mode["pass"] == "inference":
            return partial(layers.inference, forward, layer, x)
        return partial(layers.input_gradient, forward, layer, x, self.upstream_copies[copy])
