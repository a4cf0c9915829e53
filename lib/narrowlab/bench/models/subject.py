"""A dense model with its inputs, and what each of its layers saw of them."""

import math
import warnings
from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from narrowlab.bench import layers
from narrowlab.bench.models.budget import Budget, Extent
from narrowlab.bench.models.preflight import Setup
from narrowlab.bench.models.sensitivity import capture
from narrowlab.bench.pipelines.variants import twin
from narrowlab.bench.runner import Checked, Skipped, Stopwatch
from narrowlab.convert.calibration.grids import has_grid
from narrowlab.convert.planning import Planner
from narrowlab.convert.quantize import convert_layer, quantize
from narrowlab.convert.recipe import Recipe
from narrowlab.formats.base import Shape
from narrowlab.formats.registry import AnyFormat
from narrowlab.integrations.compressed.schemes import why_not_exported
from narrowlab.nn.dense import is_linear, weight_of
from narrowlab.nn.joinable import siblings
from narrowlab.nn.storage import resident_bytes
from narrowlab.results import layerwise, sheets, store
from narrowlab.results.layerwise import Effect, Traffic
from narrowlab.results.wording import few

__all__ = ["Subject", "twin", "weight_bytes"]

Options = dict[str | None, Effect]  # of one layer, by format; None leaves it dense
NOTHING = Effect(0, 0, 0)


class Subject:
    def __init__(self, setup: Setup) -> None:
        self.parameters, self.task = setup.parameters, setup.load()
        self.dense, self.captures = self.task.dense, capture(self.task, setup.layers)
        if not self.captures:
            raise RuntimeError("the model calls none of its layers on these inputs")
        self.shapes = {name: setup.layers[name] for name in self.captures}
        self._places = {name: at for at, name in enumerate(self.shapes)}
        self.uncalled = [name for name in setup.layers if name not in self.captures]
        convertible = sum(weight_bytes(self.dense, name) for name in self.shapes)
        weights = sum(map(math.prod, self.shapes.values()))
        self.extent = Extent(weights, resident_bytes(self.dense) - convertible)
        # After a crash or on resuming, recipes build on these, so the crash is not repeated.
        out = self.parameters.out
        rows = store.read(out).rows if out and (out / store.RESULT_FILE).is_file() else []
        self.probed = {row.contender: row for row in rows if row.mode == layerwise.SENSITIVITY}
        self.effects: dict[str, dict[str, Effect]] = {  # by format, and then by layer
            name: {layer: Effect(*values) for layer, values in row.series.items()}
            for name, row in self.probed.items()
            if name != self.parameters.baseline
        }
        # The µs of each layer, by contender. Measured anew, they would give another recipe.
        self.times = next((row.series for row in rows if row.mode == layerwise.PACE), {})

    def skip_if_it_crashed(self, name: str) -> None:
        if (row := self.probed.get(name)) and row.status == "failed":
            raise Skipped(f"it failed earlier in this run: {row.reason}")

    def converted(self, format: AnyFormat) -> tuple[nn.Module, list[str], list[str]]:
        """The model in `format`, the layers that took it, and why each of the others did not."""
        model, everywhere = twin(self.dense), Recipe(layers=dict.fromkeys(self.shapes, format.name))
        planned = Planner(model, everywhere, None, None, 0, formats=[format]).steps()
        steps = [step for step in planned if step.name in self.shapes]
        if not (taken := [step.name for step in steps if not step.reason]):
            raise Skipped(steps[0].reason)
        for name in taken:
            convert_layer(model.get_submodule(name), format)
        return model, taken, [step.reason for step in steps if step.reason]

    def calibrated(self, formats: dict[str, AnyFormat]) -> tuple[nn.Module, list[str]]:
        """The model with those formats in those layers, and what `nl.quantize` warned of."""
        if not self.task.calibrating:
            raise Skipped("the inputs are too few to set a part aside for calibration")
        if not any(map(has_grid, formats.values())):
            raise Skipped("its formats choose their own codes")
        recipe = Recipe(layers={layer: format.name for layer, format in formats.items()})
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
            batches = self.task.calibrating
            model = quantize(
                twin(self.dense), recipe, formats=formats.values(), calibration=batches
            )
        return model, [str(one.message) for one in said if "not calibrated" in str(one.message)]

    def solve(self, budget: Budget) -> dict[str, str]:
        """The formats of the layers that do not stay dense, for the least damage in `budget`."""
        from narrowlab.bench.models import solver  # which needs the extra

        options = self._options()
        if budget.is_time:
            options = {layer: self._in_nanoseconds(layer, each) for layer, each in options.items()}
        sets = {layer: self._decided_with(layer) for layer in options}
        options = {
            names[0]: solver.together([options.get(name, {None: NOTHING}) for name in names])
            for names in sets.values()
        }
        if reason := budget.why_unmet(solver.least_bytes(options), self.extent):
            raise Skipped(reason)
        choices = solver.solve(options, budget.allowance(self.extent))
        if not any(choices.values()):
            raise Skipped(f"the model fits in {budget} as it is")
        return {layer: name for layer, names in sets.items() if (name := choices[names[0]])}

    def _options(self) -> dict[str, Options]:
        options: dict[str, Options] = {
            layer: {None: Effect(0, 0, weight_bytes(self.dense, layer))} for layer in self.shapes
        }
        for format in self.parameters.formats:
            for layer, effect in self.effects[format.name].items():
                if not (self.parameters.export and why_not_exported(format, self.shapes[layer][1])):
                    options[layer][format.name] = effect
        return options

    def _in_nanoseconds(self, layer: str, options: Options) -> Options:
        if (baseline := self.parameters.baseline) not in self.times:
            raise Skipped("the layers could not be timed")
        at = self._places[layer]
        return {
            name: effect._replace(bytes=math.ceil(1e3 * self.times[name or baseline][at]))
            for name, effect in options.items()
            if (name or baseline) in self.times
        }

    def layers_us(self, names: dict[str, str]) -> dict[str, float]:
        """As a metric, the time of all the layers in those formats, if it is known."""
        formats = [names.get(layer, self.parameters.baseline) for layer in self.shapes]
        if not self.times.keys() >= set(formats):
            return {}
        return {"layers_us": sum(self.times[name][at] for at, name in enumerate(formats))}

    def _decided_with(self, layer: str) -> list[str]:
        """For export, the layers that a server joins. One that is left out keeps them all dense."""
        names = siblings(layer) if self.parameters.export else [layer]
        owner = self.dense.get_submodule(layer.rpartition(".")[0])
        return [one for one in names if one == layer or hasattr(owner, one.rpartition(".")[2])]

    def sized(self, model: nn.Module) -> Checked:
        size = resident_bytes(model)
        bits = 8 * (size - self.extent.other_bytes) / self.extent.weights
        return Checked("", metrics={"resident_bytes": size, "bits_per_weight": bits})

    def traffic(self) -> Checked:
        series = {
            name: list(Traffic(self.captures[name].rows, k, n, weight_bytes(self.dense, name)))
            for name, (n, k) in self.shapes.items()
        }
        flags = [f"Never called on these inputs, and so left dense: {few(self.uncalled)}."]
        return Checked("", series=series, flags=flags if self.uncalled else [])

    def judged(self, name: str, model: nn.Module, known: Checked) -> Checked:
        """On the held-out inputs."""
        judged = self.task.judge(model)
        judged.impl, judged.emulated, judged.flags = known.impl, known.emulated, known.flags
        files = {sheets.file_name(name): png for png in judged.files.values()}
        return replace(judged, metrics=known.metrics | judged.metrics, files=files)

    def stopwatch(self, model: nn.Module, formats: dict[str, AnyFormat]) -> Stopwatch:
        flops: Counter[int] = Counter()  # of the layers alone, so the floor is a low one
        for name, (n, k) in self.shapes.items():
            format = formats.get(name) if is_linear(self.dense.get_submodule(name)) else None
            flops[format.operand_bits if format else 16] += 2 * self.captures[name].rows * n * k
        whole = layerwise.WHOLE_MODEL
        return Stopwatch(lambda: {whole: self.task.time_us(model)}, {whole: dict(flops)})

    def check_layer(
        self, model: nn.Module, name: str, format: AnyFormat | None, rows: int = 0
    ) -> Checked:
        """On Gaussian tokens, where no outlier can be taken for a fault of the kernel."""
        dense, generator = self.plain(name), torch.Generator().manual_seed(self.parameters.seed)
        x = torch.randn(rows or self.captures[name].rows, dense.in_features, generator=generator)
        layer = model.get_submodule(name) if format else dense
        return layers.LayerCheck(dense, layer, format).inference(x.to(dense.weight))

    def busiest(self, names: list[str]) -> dict[Shape, str]:
        """Among the linear layers of each shape, the first with the most rows."""
        linears = (name for name in reversed(names) if is_linear(self.dense.get_submodule(name)))
        ranked = sorted(linears, key=lambda name: self.captures[name].rows)
        return {self.shapes[name]: name for name in ranked}

    def plain(self, name: str) -> nn.Linear:
        layer = self.dense.get_submodule(name)
        return layers.frozen_linear(weight_of(layer).contiguous(), layer._parameters.get("bias"))


def weight_bytes(model: nn.Module, name: str) -> int:
    """Of a layer's weight, however it is stored."""
    layer = model.get_submodule(name)
    return resident_bytes(layer) - getattr(layer.bias, "nbytes", 0)
