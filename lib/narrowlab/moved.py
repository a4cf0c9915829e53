"""Modules that a release had elsewhere. Imports and pickles that name the old place still work."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "formats.checkpoint": "convert.checkpoint",
    "formats.checkpoint.comfy_read": "integrations.comfy.read",
    "formats.checkpoint.comfy_write": "integrations.comfy.write",
    "formats.checkpoint.contents": "convert.checkpoint.contents",
    "formats.checkpoint.native": "convert.checkpoint.native",
    "formats.checkpoint.restore": "convert.checkpoint.restore",
    "formats.convert": "convert.quantize",
    "formats.convolution": "nn.convolution",
    "formats.ffn": "nn.ffn",
    "formats.function": "nn.function",
    "formats.fusion": "integrations.fusion",
    "formats.fusion.block": "integrations.fusion.block",
    "formats.fusion.zimage": "integrations.fusion.zimage",
    "formats.layer": "nn.linear",
    "formats.linears": "nn.dense",
    "formats.lora": "integrations.peft",
    "formats.patterns": "convert.patterns",
    "formats.planning": "convert.planning",
    "formats.quanto_layer": "integrations.quanto_layer",
    "formats.recipe": "convert.recipe",
    "formats.storage": "nn.storage",
    "formats.weight": "nn.weight",
    "measure": "bench",
    "measure.ceilings": "bench.ceilings",
    "measure.environment": "bench.environment",
    "measure.error": "bench.error",
    "measure.executed": "bench.executed",
    "measure.images": "bench.images",
    "measure.memory": "bench.memory",
    "measure.state": "bench.state",
    "measure.timing": "bench.timing",
    "studies.doctor": "bench.doctor",
    "studies.extras": "bench.extras",
    "studies.ffn.peers": "bench.peers",
    "studies.images.parameters": "bench.pipelines.parameters",
    "studies.images.preflight": "bench.pipelines.preflight",
    "studies.images.random_zimage": "bench.pipelines.random_weights",
    "studies.images.sampler": "bench.pipelines.sampler",
    "studies.images.source": "bench.pipelines.source",
    "studies.images.step": "bench.pipelines.step",
    "studies.images.variants": "bench.pipelines.variants",
    "studies.layers": "bench.layers",
    "studies.model.budget": "bench.models.budget",
    "studies.model.diffusion": "bench.models.diffusion",
    "studies.model.language": "bench.models.language",
    "studies.model.parameters": "bench.models.parameters",
    "studies.model.preflight": "bench.models.preflight",
    "studies.model.sensitivity": "bench.models.sensitivity",
    "studies.model.solver": "bench.models.solver",
    "studies.model.sources": "bench.models.sources",
    "studies.model.task": "bench.models.task",
    "studies.model.texts": "bench.models.texts",
    "studies.parameters": "bench.parameters",
    "studies.parameters.common": "bench.parameters.common",
    "studies.parameters.formats": "bench.parameters.formats",
    "studies.parameters.parsing": "bench.parameters.parsing",
    "studies.runner": "bench.runner",
    "studies.scheduler": "bench.scheduler",
    "studies.hazards": "hazards",
    "studies.hazards.numbers": "hazards.numbers",
    "studies.hazards.subject": "hazards.subject",
    "studies.hazards.usage": "hazards.usage",
    "ops.modulation": "ops.elementwise",
    "ops.modulation.public": "ops.elementwise.modulation",
    "ops.producers": "ops.quantize",
    "ops.producers.activations": "ops.quantize.activations",
    "ops.producers.public": "ops.quantize.public",
    "ops.producers.request": "ops.quantize.public",
    "views.labels": "results.labels",
}
PACKAGE = "narrowlab."


class MovedModules:
    """A finder and loader for `sys.meta_path`, which gives the new module under its old name."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith(PACKAGE) and name.removeprefix(PACKAGE) in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        sys.modules[old] = import_module(PACKAGE + MOVED[old.removeprefix(PACKAGE)])
