"""Writing ComfyUI's layout. Every layer is carried over exactly, or refused."""

import json
import warnings
from typing import Any

import torch
from torch.nn.functional import pad

from narrowlab.convert.checkpoint.contents import Contents, Layer, join
from narrowlab.formats import codecs
from narrowlab.formats.base import Bfloat16, Tensors
from narrowlab.formats.registry import from_handle
from narrowlab.formats.scaled import Scaled
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.nn.function import decode
from narrowlab.numerics import nvfp4, packing
from narrowlab.numerics.swizzle import swizzle, unswizzle

Marker = dict[str, Any]
EXTRAS = {"gains": "pre_quant_scale", "input_scale": "input_scale"}  # our keys, to ComfyUI's


def write(contents: Contents) -> tuple[Tensors, dict[str, str]]:
    tensors = contents.plain | {
        name: contents.plain[first].clone() for name, first in contents.aliases.items()
    }
    tensors = {name: tensor for name, tensor in tensors.items() if name not in contents.transient}
    for path, layer in contents.layers.items():
        try:
            entries = _entries(layer)
        except ValueError as error:
            raise ValueError(f"cannot write {path or 'the layer'} for ComfyUI: {error}") from None
        tensors |= {join(path, key): tensor.contiguous() for key, tensor in entries.items()}
    return tensors, {}


def _entries(layer: Layer) -> Tensors:
    format = layer.format
    if layer.is_convolution:
        raise ValueError("it has no quantized convolutions; quantize without convolutions=True")
    if isinstance(format, Bfloat16):
        return {"weight": layer.tensors["values"]}
    if (held := format.held_shape(layer.tensors, layer.shape)) != layer.shape:
        warnings.warn("ComfyUI cannot pad K, so padded layers are written decoded", stacklevel=1)
        return {"weight": decode(format, layer.tensors, held, layer.dtype)[:, : layer.shape[1]]}
    if isinstance(format, WeightOnly):
        return _entries(_as_scaled(layer))
    if not isinstance(format, Scaled):
        raise ValueError(f"it has no counterpart of {format.name}")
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
    (n, k), tensors, name = layer.shape, dict(layer.tensors), "convrot8+rotation=1"
    if "block_scales" in tensors:
        name, tensors["scale"] = "w4a4", tensors.pop("scales")
        tensors["block_scales"] = unswizzle(tensors["block_scales"], n, k // nvfp4.BLOCK)
    return Layer(from_handle(f"{name}+activations=none"), layer.shape, layer.dtype, tensors)


def _int8(layer: Layer, format: Scaled, block: int) -> tuple[Marker, Tensors]:
    """Narrower integers go as the int8 operand that they fold onto."""
    marker: Marker = {"format": "int8_tensorwise"}
    if block > 1:
        marker |= {"convrot": True, "convrot_groupsize": block}
    codes = format.codec.operand(layer.tensors, layer.shape)
    return marker, {"weight": codes, "weight_scale": layer.tensors["scales"][:, None]}


def _int4(layer: Layer, format: Scaled, block: int) -> tuple[Marker, Tensors]:
    marker: Marker = {"format": "convrot_w4a4", "convrot_groupsize": block}
    if format.activations == "int8":
        marker["linear_dtype"] = "int8"
    nibbles = format.codec.operand(layer.tensors, layer.shape).view(torch.uint8) & 15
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
