"""Each format and each recipe on the whole model: checked, probed, judged and timed."""

import math
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from narrowlab.bench import layers
from narrowlab.bench.executed import eager
from narrowlab.bench.models import solver
from narrowlab.bench.models.budget import Extent
from narrowlab.bench.models.preflight import Setup
from narrowlab.bench.models.sensitivity import capture, sensitivity
from narrowlab.bench.pipelines.variants import twin
from narrowlab.bench.runner import Checked, Entry, Skipped, Stopwatch, Workload, Wrong
from narrowlab.bench.timing import Copies
from narrowlab.convert.planning import Planner
from narrowlab.convert.quantize import convert_layer, quantize
from narrowlab.convert.recipe import Recipe
from narrowlab.formats.base import Shape
from narrowlab.formats.registry import AnyFormat
from narrowlab.nn.dense import is_linear, weight_of
from narrowlab.nn.storage import resident_bytes
from narrowlab.results import layerwise, store
from narrowlab.results.layerwise import Effect, Traffic
from narrowlab.results.schema import Row
from narrowlab.results.wording import count, few


@dataclass
class Contender:
    model: nn.Module
    formats: dict[str, AnyFormat]  # by converted layer
    shared: Checked  # what all its rows have in common


class Bench:
    def __init__(self, setup: Setup) -> None:
        self.parameters, self.task = setup.parameters, setup.load()
        self.formats, self.dense = self.parameters.contenders, self.task.dense
        self.captures = capture(self.task, setup.layers)
        if not self.captures:
            raise RuntimeError("the model calls none of its layers on these inputs")
        self.shapes = {name: setup.layers[name] for name in self.captures}
        self.uncalled = [name for name in setup.layers if name not in self.captures]
        self.extent = Extent(
            sum(map(math.prod, self.shapes.values())),
            resident_bytes(self.dense) - sum(_bytes(self.dense, name) for name in self.shapes),
        )
        self.contenders: dict[str, Contender] = {}
        self.effects: dict[str, dict[str, Effect]] = {}  # by format, and then by layer
        self.inherited = _finished_probes(self.parameters.out)

    def check(self, entry: Entry) -> Checked:
        name = entry.contender
        if entry.mode == layerwise.SENSITIVITY:
            return self._probed(name) if self.formats[name] else self._traffic()
        contender = self._contender(name)
        if entry.mode == layerwise.ASSIGNMENT:
            order = self.parameters.formats
            indices = {layer: [1.0 * order.index(one)] for layer, one in contender.formats.items()}
            return replace(contender.shared, series=indices)
        if entry.mode == layerwise.QUALITY:
            return self._judged(name, contender)
        if entry.passes:
            return replace(contender.shared, workload=self._stopwatch(contender))
        return self._one_layer(contender, str(entry.mode["pass"]))

    def _contender(self, name: str) -> Contender:
        if (row := self.inherited.get(name)) and row.status == "failed":
            raise Skipped(f"it failed earlier in this run: {row.reason}")
        if name not in self.contenders:
            if name.startswith(layerwise.RECIPE):
                self.contenders[name] = self._mixed(name.removeprefix(layerwise.RECIPE))
            elif format := self.formats.get(name):
                self.contenders[name] = self._uniform(format)
            else:
                self.contenders[name] = Contender(self.dense, {}, self._sized(self.dense))
        return self.contenders[name]

    def _uniform(self, format: AnyFormat) -> Contender:
        """Layers that cannot take the format stay dense, as with `quantize`, and count as such."""
        model, everywhere = twin(self.dense), Recipe(layers=dict.fromkeys(self.shapes, format.name))
        planned = Planner(model, everywhere, None, None, 0, formats=[format]).steps()
        steps = [step for step in planned if step.name in self.shapes]
        if not (taken := [step.name for step in steps if not step.reason]):
            raise Skipped(steps[0].reason)
        for name in taken:
            convert_layer(model.get_submodule(name), format)
        contender = Contender(model, dict.fromkeys(taken, format), self._sized(model))
        checks = [self._check_layer(contender, name) for name in self._busiest(taken).values()]
        contender.shared.impl = checks[0].impl if checks else "convolutions decoded on each call"
        contender.shared.emulated = any(checked.emulated for checked in checks)
        if left := [step for step in steps if step.reason]:
            contender.shared.flags = [f"{count(len(left), 'layer')} left dense: {left[0].reason}"]
        return contender

    def _mixed(self, label: str) -> Contender:
        budget = next(one for one in self.parameters.budget if str(one) == label)
        options: dict[str, dict[str | None, Effect]] = {
            layer: {None: Effect(0, 0, _bytes(self.dense, layer))} for layer in self.shapes
        }
        for format in self.parameters.formats:
            for layer, effect in self._effects(format.name).items():
                options[layer][format.name] = effect
        if reason := budget.why_unmet(solver.least_bytes(options), self.extent):
            raise Skipped(reason)
        choices = solver.solve(options, budget.allowance(self.extent))
        chosen = {layer: name for layer, name in choices.items() if name}
        if not chosen:
            raise Skipped(f"the model fits in {budget} as it is")
        # Through the public function, so that what is measured is what the file will give.
        model = quantize(twin(self.dense), Recipe(layers=chosen), formats=self.parameters.formats)
        shared = self._sized(model)
        shared.metrics["damage"] = sum(options[layer][chosen[layer]].damage for layer in chosen)
        used = Counter(chosen.values())
        shared.impl = ", ".join(f"{name} in {layers}" for name, layers in used.most_common())
        shared.emulated = any(self._contender(name).shared.emulated for name in used)
        by_name = {format.name: format for format in self.parameters.formats}
        return Contender(model, {layer: by_name[name] for layer, name in chosen.items()}, shared)

    def _effects(self, name: str) -> dict[str, Effect]:
        if row := self.inherited.get(name):
            return {layer: Effect(*values) for layer, values in row.series.items()}
        if name not in self.effects:  # an earlier worker's, on a host that cannot see its rows
            with suppress(Skipped, Wrong):
                self._probed(name)
        return self.effects[name]

    def _sized(self, model: nn.Module) -> Checked:
        size = resident_bytes(model)
        bits = 8 * (size - self.extent.other_bytes) / self.extent.weights
        return Checked("", metrics={"resident_bytes": size, "bits_per_weight": bits})

    def _traffic(self) -> Checked:
        series = {
            name: list(Traffic(self.captures[name].rows, k, n, _bytes(self.dense, name)))
            for name, (n, k) in self.shapes.items()
        }
        flags = [f"Never called on these inputs, and so left dense: {few(self.uncalled)}."]
        return Checked("", series=series, flags=flags if self.uncalled else [])

    def _probed(self, name: str) -> Checked:
        self.effects[name] = {}  # no recipe takes a format that fails here
        contender = self._contender(name)
        converted = {layer: contender.model.get_submodule(layer) for layer in contender.formats}
        measured = sensitivity(self.task, converted, self.parameters.probes, self.parameters.seed)
        if bad := [layer for layer, pair in measured.items() if not all(map(math.isfinite, pair))]:
            raise Wrong(f"its error is NaN or infinite in {few(bad)}")
        self.effects[name] = effects = {
            layer: Effect(
                float(f"{error:.4g}"), float(f"{harm:.4g}"), _bytes(contender.model, layer)
            )
            for layer, (error, harm) in measured.items()
        }
        metrics = contender.shared.metrics | {"damage": sum(one.damage for one in effects.values())}
        series = {layer: list(effect) for layer, effect in effects.items()}
        return replace(contender.shared, metrics=metrics, series=series)

    def _judged(self, name: str, contender: Contender) -> Checked:
        judged, shared = self.task.judge(contender.model), contender.shared
        files = {
            f"images.{zlib.crc32(name.encode()):08x}.png": png for png in judged.files.values()
        }
        judged.impl, judged.emulated, judged.flags = shared.impl, shared.emulated, shared.flags
        return replace(judged, metrics=shared.metrics | judged.metrics, files=files)

    def _stopwatch(self, contender: Contender) -> Stopwatch:
        flops: Counter[int] = Counter()  # of the layers alone, so the floor is a low one
        for name, (n, k) in self.shapes.items():
            format = contender.formats.get(name) if self._is_linear(name) else None
            flops[format.operand_bits if format else 16] += 2 * self.captures[name].rows * n * k
        return Stopwatch(
            lambda: {layerwise.WHOLE_MODEL: self.task.time_us(contender.model)},
            {layerwise.WHOLE_MODEL: dict(flops)},
        )

    def _one_layer(self, contender: Contender, label: str) -> Checked:
        """The busiest layer of a shape, on the input that the model gave it."""
        busiest = self._busiest(list(self.shapes))
        names = {layerwise.layer_pass(k, n): name for (n, k), name in busiest.items()}
        if (name := names.get(label)) is None:
            raise Skipped("the model calls no layer of this shape")
        if (format := contender.formats.get(name)) is None and contender.formats:
            raise Skipped("it leaves layers of this shape dense")
        dense, (n, k) = self._plain(name), self.shapes[name]
        x = self.captures[name].x.reshape(-1, k).to(dense.weight)
        copies = layers.copies_of(layers.converted(dense, format), dense, format)
        x_copies, checked = Copies(x.clone), self._check_layer(contender, name, len(x))
        checked.metrics = {"rows": len(x)}
        checked.workload = Workload(
            lambda index: partial(layers.inference, eager, copies[index], x_copies[index]),
            bytes_read=resident_bytes(copies[0]) + x.nbytes,
            bytes_written=len(x) * n * x.itemsize,
            flops=layers.product_flops(format, 2.0 * len(x) * n * k, False),
        )
        return checked

    def _check_layer(self, contender: Contender, name: str, rows: int | None = None) -> Checked:
        """On Gaussian tokens, where no outlier can be taken for a fault of the kernel."""
        dense, format = self._plain(name), contender.formats.get(name)
        generator = torch.Generator().manual_seed(self.parameters.seed)
        x = layers.gaussian_tokens(
            rows or self.captures[name].rows, dense.in_features, generator, 0
        )
        layer = contender.model.get_submodule(name) if format else dense
        return layers.LayerCheck(dense, layer, format).inference(x.to(dense.weight))

    def _busiest(self, names: list[str]) -> dict[Shape, str]:
        """Among the linear layers of each shape, the first with the most rows."""
        linears = filter(self._is_linear, reversed(names))
        ranked = sorted(linears, key=lambda name: self.captures[name].rows)
        return {self.shapes[name]: name for name in ranked}

    def _is_linear(self, name: str) -> bool:
        return is_linear(self.dense.get_submodule(name))

    def _plain(self, name: str) -> nn.Linear:
        layer = self.dense.get_submodule(name)
        return layers.frozen_linear(weight_of(layer).contiguous(), layer._parameters.get("bias"))


def _bytes(model: nn.Module, name: str) -> int:
    """Of a layer's weight, however it is stored."""
    layer = model.get_submodule(name)
    return resident_bytes(layer) - getattr(layer.bias, "nbytes", 0)


def _finished_probes(out: Path | None) -> dict[str, Row]:
    """After a crash or on resuming, recipes build on these, so the crash is not repeated."""
    rows = store.read(out).rows if out and (out / store.RESULT_FILE).is_file() else []
    return {row.contender: row for row in rows if row.mode == layerwise.SENSITIVITY}
