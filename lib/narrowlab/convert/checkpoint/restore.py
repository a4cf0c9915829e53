"""Putting a checkpoint's contents into a model: all checks first, then all changes."""

from typing import cast

import torch
from torch import Tensor, nn

from narrowlab.convert.checkpoint.contents import Contents, Layer, join, plain_tensors
from narrowlab.convert.quantize import install, share
from narrowlab.formats.base import Slot
from narrowlab.formats.scaled import Scaled
from narrowlab.nn.dense import is_linear, shape_of, why_not_plain
from narrowlab.nn.embedding import owner_class
from narrowlab.nn.library import LibraryLinear
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.mixture import why_not_stacked
from narrowlab.nn.owner import MATRIX, MatrixOwner, matrix_of
from narrowlab.nn.stacks import Stacked, layer_at
from narrowlab.nn.storage import is_sharded
from narrowlab.results.wording import few

ORDER = (
    "; a skeleton takes adapters, fused projections or nl.quantize before loading only if the "
    "model took them before saving"
)


def linear_at(skeleton: nn.Module, path: str) -> nn.Module:
    try:
        module = layer_at(skeleton, path)
    except AttributeError:
        raise ValueError(
            f"it is for another model: this one has no layer {path!r}{ORDER}"
        ) from None
    if not is_linear(module):
        raise ValueError(
            f"it is for another model: {path!r} is a {type(module).__name__} here{ORDER}"
        )
    if not isinstance(module, QuantLinear) and (reason := why_not_plain(module)):
        raise ValueError(f"layer {path!r} cannot be quantized in this model: {reason}")
    return module


def _owner_of(skeleton: nn.Module, path: str) -> nn.Module | None:
    """The convolution or embedding that owns the layer at `path`, or would if it were quantized."""
    owner, _, name = path.rpartition(".")
    try:
        module = skeleton.get_submodule(owner)
    except AttributeError:
        return None
    if name != MATRIX or owner_class(module) is None:
        return None
    if not isinstance(module, MatrixOwner) and (reason := why_not_plain(module)):
        raise ValueError(f"layer {owner!r} cannot be quantized in this model: {reason}")
    return module


class Restoration:
    """Making one raises ValueError if the contents do not fit; only `commit` changes the model."""

    def __init__(self, skeleton: nn.Module, contents: Contents) -> None:
        _check_skeleton(skeleton)
        self.layers: dict[nn.Module, Layer] = {}
        self.modules: dict[str, nn.Module] = {}
        for path, layer in contents.layers.items():
            module = self.modules[path] = _owner_of(skeleton, path) or linear_at(skeleton, path)
            holder = matrix_of(module) or module
            check_layer(path, layer, holder)
            if layer.tied_to is None:
                device = _home(cast(Tensor, holder.weight))
                layer.tensors = {key: tensor.to(device) for key, tensor in layer.tensors.items()}
            self.layers[module] = layer
        self.assignments = self._match(skeleton, contents)

    def commit(self) -> None:
        for module, key, tensor in self.assignments:
            setattr(module, key, tensor)
        for module, layer in self.layers.items():
            if layer.tied_to is None:
                install(module, layer.format, layer.tensors, layer.dtype)
            else:
                share(module, self.modules[layer.tied_to])

    def _match(
        self, skeleton: nn.Module, contents: Contents
    ) -> list[tuple[nn.Module, str, Tensor]]:
        stacks = {path for path, module in self.modules.items() if isinstance(module, Stacked)}
        wanted = {
            join(path, key): (module, key, tensor)
            for path, module in skeleton.named_modules()
            for key, tensor in plain_tensors(module).items()
            if not (key == "weight" and module in self.layers) and join(path, key) not in stacks
        }
        if extra := sorted(set(contents.plain) - set(wanted)):
            raise ValueError(f"it is for another model: this one has no {few(extra)}{ORDER}")
        assignments, missing, placed = [], [], dict[str, Tensor]()
        for name, (module, key, old) in wanted.items():
            transient = key in module._non_persistent_buffers_set
            source = contents.aliases.get(name, name)
            if source not in contents.plain:
                if old.is_meta or not transient:
                    missing.append(name)
                continue
            new = contents.plain[source]
            if new.shape != old.shape and not transient:
                shapes = f"{tuple(new.shape)} there and {tuple(old.shape)} here"
                raise ValueError(f"it is for another model: {name} is {shapes}")
            if source not in placed:
                placed[source] = new.to(_home(old))
            if isinstance(old, nn.Parameter) and not isinstance(placed[source], nn.Parameter):
                trainable = old.requires_grad and new.is_floating_point()
                placed[source] = nn.Parameter(placed[source], trainable)
            assignments.append((module, key, placed[source]))
        if missing:
            raise ValueError(f"it lacks {few(missing)}, which this model needs{ORDER}")
        return assignments


def _check_skeleton(skeleton: nn.Module) -> None:
    for path, module in skeleton.named_modules():
        own = list(module.parameters(recurse=False))
        if any(is_sharded(one) or (one.is_meta and "_hf_hook" in vars(module)) for one in own):
            raise ValueError(
                f"{path!r} is offloaded or sharded; load before offloading or sharding"
            )
        if vars(module).get("merged_adapters"):
            raise ValueError(f"{path!r} has a merged adapter; load before merging")
        if isinstance(module, LibraryLinear):
            raise ValueError(f"{path!r} is {module.format.name} here; load before quantizing")


def _home(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def check_layer(path: str, layer: Layer, module: nn.Module) -> None:
    if layer.shape != shape_of(module):
        shapes = f"{layer.shape} there and {shape_of(module)} here"
        raise ValueError(f"it is for another model: layer {path!r} is {shapes}")
    if isinstance(module, Stacked) and (reason := why_not_stacked(layer.format)):
        raise ValueError(f"layer {path!r} is damaged: {reason}")
    found = {key: Slot(tuple(part.shape), part.dtype) for key, part in layer.tensors.items()}
    held = layer.format.held_shape(layer.tensors, layer.shape)
    expected = layer.format.layout(held) or found
    if isinstance(layer.format, Scaled):
        extras = layer.format.extras(held)
        expected |= {key: slot for key, slot in extras.items() if key in found}
    for key in sorted({*expected, *found}):
        if expected.get(key) != found.get(key):
            raise ValueError(
                f"layer {path!r} is damaged: {layer.format.name} needs {key} to be "
                f"{expected.get(key, 'absent')}, not {found.get(key, 'absent')}"
            )
        if found[key].dtype == torch.float32 and not layer.tensors[key].isfinite().all():
            raise ValueError(f"layer {path!r} is damaged: its {key} hold NaN or infinity")
    if reason := layer.format.why_damaged(layer.tensors):
        raise ValueError(f"layer {path!r} is damaged: {reason}")
