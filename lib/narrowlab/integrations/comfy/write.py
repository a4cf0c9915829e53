"""Writing ComfyUI's layout. Every layer is carried over exactly, warned of, or refused."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from narrowlab.convert.checkpoint.contents import Contents, Layer, join
from narrowlab.formats import codecs
from narrowlab.formats.base import Bfloat16, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.formats.scaled import Scaled
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.integrations.comfy import rows
from narrowlab.integrations.comfy.names import BY_CLASS, OWN_NAMES, Architecture, architecture_of
from narrowlab.integrations.projections import JOINED
from narrowlab.nn.experts import decoded_stack
from narrowlab.numerics import nvfp4, packing
from narrowlab.numerics.swizzle import swizzle, unswizzle
from narrowlab.results.wording import few

Marker = dict[str, Any]
EXTRAS = {"gains": "pre_quant_scale", "input_scale": "input_scale"}  # our keys, to ComfyUI's
FOUR_BITS = codecs.Nvfp4(), codecs.PackedRows(4)


def write(contents: Contents, model: nn.Module) -> tuple[Tensors, dict[str, str]]:
    plain = contents.plain | {
        name: contents.plain[first].clone() for name, first in contents.aliases.items()
    }
    plain = {name: tensor for name, tensor in plain.items() if name not in contents.transient}
    layers, names = contents.layers, architecture_of(model) or OWN_NAMES
    if names is not OWN_NAMES:
        if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
            raise ValueError("ComfyUI cannot read adapters there; call nl.merge_lora before saving")
        # diffusers keeps the parts of the projections that it has fused.
        plain = {name: one for name, one in plain.items() if not JOINED.keys() & name.split(".")}
        layers = {name: one for name, one in layers.items() if not JOINED.keys() & name.split(".")}
    stacks = [path for path, layer in layers.items() if layer.is_stack]
    tensors, decoded, notes = _layers({k: v for k, v in layers.items() if not v.is_stack}, names)
    plain |= decoded
    for path in stacks:
        owner, _, key = path.rpartition(".")
        plain[path] = decoded_stack(model.get_submodule(owner), key).cpu()
    if stacks:
        notes.append(f"{few(stacks)} written decoded, since the layout has no quantized experts")
    for theirs, keys in names.groups(plain).items():
        whole = torch.cat([plain[key] for key in keys]) if keys[1:] else plain[keys[0]]
        tensors[theirs] = whole.roll(len(whole) // 2, 0) if names.is_swapped(theirs) else whole
    for flag, option in names.flags:
        if cast(Any, model).config.get(option):
            tensors[flag] = torch.empty(0, device="cpu")
    if names is OWN_NAMES:
        notes.append(
            f"the names in this file are {type(model).__name__}'s own, and ComfyUI may expect "
            f"others; its names are known for {', '.join(BY_CLASS)}"
        )
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, {}


def _layers(layers: dict[str, Layer], names: Architecture) -> tuple[Tensors, Tensors, list[str]]:
    """ComfyUI's entries, the dense weights that go instead under our names, and what to warn of."""
    entries, decoded, reasons, moved = Tensors(), Tensors(), defaultdict(list), 0.0
    for theirs, paths in names.groups(layers).items():
        parts = [_exportable(path, layers[path]) for path in paths]
        if reason := _why_decoded(parts, names.rename(paths[0])[2], theirs in names.measured):
            reasons[reason].append(theirs or "the layer")
        if reason or isinstance(parts[0].format, Bfloat16):
            for path, part in zip(paths, parts, strict=True):
                decoded[join(path, "weight")] = _dense(part)
            continue
        layer, error = rows.join(parts)
        if names.is_swapped(theirs):
            layer = rows.take(layer, torch.arange(n := layer.shape[0], device="cpu").roll(n // 2))
        with _naming(paths[0]):
            entries |= {join(theirs, key): one for key, one in _entries(layer).items()}
        moved = max(moved, error)
    notes = [f"{few(paths)} written decoded, since {why}" for why, paths in reasons.items()]
    if moved:
        notes.append(
            "ComfyUI has one tensor scale for Q, K and V, and sharing it moved their weights by "
            f"up to {moved:.1%}"
        )
    return entries, decoded, notes


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot write {path or 'the layer'} for ComfyUI: {error}") from None


def _exportable(path: str, layer: Layer) -> Layer:
    """In a `Scaled` format or in bf16."""
    with _naming(path):
        if layer.is_owned:
            raise ValueError(
                "it has no quantized convolutions or embeddings; "
                "quantize without convolutions=True and embeddings=True"
            )
        is_grouped = isinstance(layer.format, WeightOnly) and layer.format.group
        if is_grouped or not isinstance(layer.format, Scaled | WeightOnly | Bfloat16):
            raise ValueError(f"it has no counterpart of {layer.format.name}")
    return _as_scaled(layer) if isinstance(layer.format, WeightOnly) else layer


def _why_decoded(parts: list[Layer], count: int, is_measured: bool) -> str | None:
    first = parts[0]
    if len(parts) < count or any(part.format != first.format for part in parts):
        return "ComfyUI joins layers there that differ in format"
    if first.format.held_shape(first.tensors, first.shape) != first.shape:
        return "ComfyUI does not pad K"
    if is_measured and getattr(first.format, "codec", None) in FOUR_BITS:
        return "ComfyUI takes a size of the model from that weight's shape"
    return None


def _dense(layer: Layer) -> Tensor:
    weight = rows.decoded(layer)
    return weight if isinstance(layer.format, Bfloat16) else weight.to(layer.dtype)


def _entries(layer: Layer) -> Tensors:
    format = cast(Scaled, layer.format)
    block = format.block_size(layer.shape[1])
    if isinstance(format.codec, codecs.Nvfp4 | codecs.E4m3Rows) and block > 1:
        raise ValueError(f"it has no rotated floats such as {format.name}; use w4a4 or convrot8")
    if isinstance(format.codec, codecs.Nvfp4):
        marker, entries = _nvfp4(layer)
    elif isinstance(format.codec, codecs.E4m3Rows):
        marker, entries = _fp8(layer, format)
    elif format.codec == codecs.PackedRows(4):
        marker, entries = _int4(layer, format, block)
    else:
        marker, entries = _int8(layer, format, block)
    if format.activations is None:
        marker["full_precision_matrix_mult"] = True
    entries |= {EXTRAS[key]: tensor for key, tensor in layer.tensors.items() if key in EXTRAS}
    text = json.dumps(marker).encode()
    return entries | {"comfy_quant": torch.tensor(list(text), dtype=torch.uint8, device="cpu")}


def _as_scaled(layer: Layer) -> Layer:
    """A weight-only layer holds the codes of an unrotated format."""
    (n, k), tensors = layer.format.padded(layer.shape), dict(layer.tensors)
    name = "convrot8+rotation=1"
    if "block_scales" in tensors:
        name, tensors["scale"] = "w4a4", tensors.pop("scales")
        tensors["block_scales"] = unswizzle(tensors["block_scales"], n, k // nvfp4.BLOCK)
    return Layer(from_handle(f"{name}+activations=none"), layer.shape, layer.dtype, tensors)


def _int8(layer: Layer, format: Scaled, block: int) -> tuple[Marker, Tensors]:
    """Narrower integers go as the int8 operand that they fold onto."""
    marker: Marker = {"format": "int8_tensorwise"}
    if block > 1:
        marker |= {"convrot": True, "convrot_groupsize": block}
    codes = format.codec.matrix(layer.tensors, layer.shape[1]).values()
    return marker, {"weight": codes, "weight_scale": layer.tensors["scales"][:, None]}


def _int4(layer: Layer, format: Scaled, block: int) -> tuple[Marker, Tensors]:
    if block < 16 or layer.shape[1] % 64:
        raise ValueError(
            "comfy-kitchen runs convrot_w4a4 only with a rotation of 16, 64 or 256 and K "
            f"divisible by 64, and this is {format.name} with K={layer.shape[1]}"
        )
    marker: Marker = {"format": "convrot_w4a4", "convrot_groupsize": block}
    if format.activations == "int8":
        marker["linear_dtype"] = "int8"
    nibbles = format.codec.matrix(layer.tensors, layer.shape[1]).values().view(torch.uint8) & 15
    weight = packing.pack_bits(nibbles, 4).view(torch.int8)
    return marker, {"weight": weight, "weight_scale": layer.tensors["scales"]}


def _nvfp4(layer: Layer) -> tuple[Marker, Tensors]:
    codes = pad(layer.tensors["codes"], (0, 0, 0, -layer.shape[0] % 16))
    return {"format": "nvfp4"}, {
        "weight": (codes << 4) | (codes >> 4),  # ComfyUI has the even column high
        "weight_scale": swizzle(layer.tensors["block_scales"]).view(torch.float8_e4m3fn),
        "weight_scale_2": layer.tensors["scale"][0],
    }


def _fp8(layer: Layer, format: Scaled) -> tuple[Marker, Tensors]:
    scales = layer.tensors["scales"]
    if not bool((scales == scales[0]).all()):
        raise ValueError(f"its FP8 has one scale, and {format.name} one a row; use convrot8")
    name = "float8_e5m2" if isinstance(format.codec, codecs.E5m2Rows) else "float8_e4m3fn"
    weight = layer.tensors["codes"].view(getattr(torch, name))
    return {"format": name}, {"weight": weight, "weight_scale": scales[0].clone()}
