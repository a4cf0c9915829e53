"""Loading a model that was saved quantized.

While a library reads the files, each such layer has empty parameters under the names of its stored
tensors, in place of its weight. Once they are filled, it becomes a quantized layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowlab.convert.checkpoint.contents import Layer, join
from narrowlab.convert.checkpoint.files import opened
from narrowlab.convert.checkpoint.restore import check_layer
from narrowlab.convert.quantize import convert_layer, install, share
from narrowlab.formats.base import Format, Layout, Tensors
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import resolve
from narrowlab.integrations.pretrained.manifest import Manifest, parts, unflatten
from narrowlab.integrations.pretrained.settings import OWN_FORMATS
from narrowlab.nn import stored
from narrowlab.nn.dense import is_linear, shape_of, weight_name, why_not_plain
from narrowlab.nn.embedding import owner_class
from narrowlab.nn.experts import attach
from narrowlab.nn.owner import MATRIX, matrix_of
from narrowlab.nn.stacks import layer_at
from narrowlab.results.wording import few


@dataclass
class Awaited:
    name: str
    module: nn.Module
    format: Format
    weight: nn.Parameter  # the skeleton's, on the meta device
    layout: Layout = field(default_factory=dict)
    source: "Awaited | None" = None  # the layer whose tensors it shares

    @property
    def prefix(self) -> str:
        return f"{MATRIX}." if owner_class(self.module) else ""

    @property
    def keys(self) -> list[str]:
        """Of its stored tensors in the model's state dict."""
        return [join(self.name, self.prefix + key) for key in self.layout]

    @property
    def tensors(self) -> Tensors:
        return {key: self.module.get_parameter(self.prefix + key) for key in self.layout}


class Reloading:
    def __init__(
        self,
        model: nn.Module,
        saved: dict[str, Any],
        files: Sequence[str],
        dtype_of: Callable[[str], torch.dtype | None],
    ) -> None:
        """`dtype_of` a weight is None where it is the skeleton's."""
        self.folder = Path(files[0]).parent if files else Path()
        self.label = few(map(str, files)) or "the state dict"
        self.config = self.folder / "config.json"
        manifest = Manifest.read(saved, self.config)
        for file in files:
            if str(file).endswith(".safetensors"):
                _check_file(Path(file))
        self.layers: dict[str, Awaited] = {}  # by their names in the file
        for name, format in manifest.layers.items():
            if found := self._find(model, name):
                path, module = found
                dtype = dtype_of(weight_name(path, module))
                weight = nn.Parameter(module.get_parameter("weight").to(dtype=dtype), False)
                self.layers[name] = Awaited(path, module, self._format(format), weight)
        for name, layer in self.layers.items():
            layer.source = self.layers.get(manifest.tied.get(name, ""))
            if layer.source is None:
                layer.layout = manifest.layout(name, layer.format, shape_of(layer.module))
        self.awaited = {key: layer for layer in self.layers.values() for key in layer.keys}
        # These are in the files only for other loaders and for code that walks a state dict.
        self.unused = {
            join(name, key)
            for path, layer in self.layers.items()
            for name in (path, layer.name)
            for key in (layer.prefix + "weight", layer.prefix + stored.FLOAT_LIKE)
        }
        self.unused |= {
            weight_name(name, layer.module)
            for path, layer in self.layers.items()
            for name in (path, layer.name)
        }
        for layer in self.layers.values():
            _stage(layer)

    def _find(self, model: nn.Module, name: str) -> tuple[str, nn.Module] | None:
        """A class with another head has other names, and may lack the layer."""
        base = getattr(model, "base_model_prefix", "")
        if name.endswith(".base_layer"):
            raise ValueError(
                f"cannot load {self.folder}: it was saved with an adapter in {name}; "
                "call nl.merge_lora before saving, or save the adapter by itself"
            )
        for path in (name, name.removeprefix(f"{base}."), join(base, name)):
            try:
                module = layer_at(model, path)
            except AttributeError:
                continue
            is_kind = is_linear(module) or owner_class(module)
            if reason := why_not_plain(module) if is_kind else f"it is a {type(module).__name__}":
                raise ValueError(f"cannot load {self.config}: {path} cannot be quantized: {reason}")
            return path, module
        return None

    def _format(self, name: str) -> Format:
        try:
            return OWN_FORMATS.get(name) or resolve(name)
        except ValueError:
            raise ValueError(
                f"cannot load {self.config}: it uses the format {name!r}, which is not built in; "
                "if it is yours, pass quantization_config=NarrowlabConfig(my_format)"
            ) from None

    def complete(self, layer: Awaited) -> None:
        """Make it a quantized layer, if all its tensors have come."""
        if not layer.layout or any(one.is_meta for one in layer.tensors.values()):
            return
        tensors = {key: _off_the_file(one.detach()) for key, one in layer.tensors.items()}
        _unstage(layer)
        try:
            (_fill_library if isinstance(layer.format, Library) else _fill)(layer, tensors)
        except ValueError as error:
            raise ValueError(f"cannot load {self.label}: {error}") from None

    def finish(self) -> None:
        for layer in self.layers.values():
            self.complete(layer)
        for layer in self.layers.values():
            if layer.source is not None and matrix_of(layer.source.module) is not None:
                _unstage(layer)
                share(layer.module, layer.source.module)
        if absent := [one.name for one in self.layers.values() if matrix_of(one.module) is None]:
            raise ValueError(
                f"cannot load {self.label}: the tensors of {few(absent)} are missing, "
                f"or are not those that {self.config.name} describes"
            )
        for layer in self.layers.values():
            layer.module.requires_grad_(False)


def _check_file(file: Path) -> None:
    """The libraries' own errors do not always say which shard it is."""
    try:
        with opened(file):
            pass
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None


def _stage(layer: Awaited) -> None:
    attach(layer.module)
    del layer.module._parameters["weight"]
    for key, slot in layer.layout.items():
        *path, name = (layer.prefix + key).split(".")
        holder: Any = layer.module
        for part in path:
            holder = holder._modules.setdefault(part, nn.Module())
        empty = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
        holder._parameters[name] = nn.Parameter(empty, requires_grad=False)


def _unstage(layer: Awaited) -> None:
    for key in layer.layout:
        name = (layer.prefix + key).partition(".")[0]
        layer.module._modules.pop(name, None)
        layer.module._parameters.pop(name, None)
    layer.layout, layer.module._parameters["weight"] = {}, layer.weight


def _off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    """A copy is aligned, and outlives a change to the file that is mapped here."""
    return tensor.clone() if tensor.is_cpu else tensor


def _fill(layer: Awaited, named: Tensors) -> None:
    tensors = {key.removeprefix(layer.format.prefix): one for key, one in named.items()}
    found = Layer(layer.format, shape_of(layer.module), layer.weight.dtype, tensors)
    check_layer(layer.name, found, layer.module)
    install(layer.module, layer.format, tensors)


def _fill_library(layer: Awaited, tensors: Tensors) -> None:
    """Only the library can build its tensor, so it builds one, whose contents are replaced."""
    device, dtype = next(iter(tensors.values())).device, layer.weight.dtype
    if reason := layer.format.why_unavailable(device, dtype):
        raise ValueError(reason)
    ones = torch.ones_like(layer.weight, device=device)
    layer.module._parameters["weight"] = nn.Parameter(ones, requires_grad=False)
    convert_layer(layer.module, layer.format)
    matrix = matrix_of(layer.module)
    assert matrix is not None
    if stored.outline(parts(matrix)) != stored.outline(tensors):
        raise ValueError(
            f"the {layer.format.name} tensors of {layer.name} are not those of a {dtype} layer; "
            "load it in the dtype that it was saved in"
        )
    state = {key: one for key, one in matrix.state_dict().items() if key != "bias"}
    filled = {key: unflatten(key, like, tensors) for key, like in state.items()}
    matrix.load_state_dict(filled, strict=False, assign=True)
