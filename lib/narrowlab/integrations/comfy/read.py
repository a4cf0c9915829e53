"""Reading ComfyUI's layout. Its files do not describe the model, so the skeleton does."""

import json
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError, model_validator
from torch import Tensor, nn

from narrowlab.convert.checkpoint.contents import Contents, Layer, join
from narrowlab.convert.checkpoint.foreign import Entries, take_plain, wanted_tensors
from narrowlab.convert.checkpoint.restore import linear_at
from narrowlab.formats import codecs
from narrowlab.formats.base import Shape, Tensors
from narrowlab.formats.registry import E5M2, from_handle
from narrowlab.integrations.comfy import rows
from narrowlab.integrations.comfy.names import OWN_NAMES, Architecture, architecture_of
from narrowlab.integrations.comfy.write import EXTRAS
from narrowlab.nn.dense import is_linear, shape_of, weight_of
from narrowlab.numerics import hadamard, nvfp4, packing
from narrowlab.numerics.sizes import ceil_div
from narrowlab.numerics.swizzle import padded_shape, unswizzle
from narrowlab.results.wording import first_problem

MODEL_PREFIX = "model.diffusion_model."
LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}


class Marker(BaseModel):
    format: Literal["int8_tensorwise", "convrot_w4a4", "nvfp4", "float8_e4m3fn", "float8_e5m2"]
    convrot: bool = False
    convrot_groupsize: Literal[4, 16, 64, 256] = 256
    linear_dtype: Literal["int4", "int8"] = "int4"
    full_precision_matrix_mult: bool = False

    @model_validator(mode="before")
    @classmethod
    def _lift_params(cls, fields: Any) -> Any:
        nested = fields.get("params") if isinstance(fields, dict) else None
        return nested | fields if isinstance(nested, dict) else fields

    def our_format(self, k: int) -> str:
        name = {
            "int8_tensorwise": "convrot8",
            "convrot_w4a4": "convrotcomfyw4a4",
            "nvfp4": "w4a4",
            "float8_e4m3fn": "w8a8fp8",
            "float8_e5m2": E5M2.name,
        }[self.format]
        if name == "convrot8":
            block = self.convrot_groupsize if self.convrot else 1
            name += "" if 1 < block == hadamard.block_size(k) else f"+rotation={block}"
        if name == "convrotcomfyw4a4":
            name += "" if self.convrot_groupsize == 256 else f"+rotation={self.convrot_groupsize}"
            name += "" if self.linear_dtype == "int4" else "+activations=int8"
        return name + ("+activations=none" if self.full_precision_matrix_mult else "")


def read(tensors: Tensors, metadata: dict[str, str], skeleton: nn.Module) -> Contents:
    wanted = wanted_tensors(skeleton)
    prefix = "" if any(name.startswith(MODEL_PREFIX) for name in wanted) else MODEL_PREFIX
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    contents = Contents()
    names = _names_in(tensors, skeleton, wanted)
    linears = names.groups(path for path, one in skeleton.named_modules() if is_linear(one))
    for path, fields in _take_markers(tensors, metadata, prefix).items():
        parts = {ours: linear_at(skeleton, ours) for ours in linears.get(path, [path])}
        sizes, widths = zip(*map(shape_of, parts.values()), strict=True)
        shape = sum(sizes), widths[0]
        try:
            marker = Marker.model_validate(fields)
            stored = _take_tensors(marker, Entries(tensors, path), shape)
        except ValidationError as error:
            raise ValueError(
                f"layer {path!r} is marked {fields} ({first_problem(error)})"
            ) from None
        format = from_handle(marker.our_format(shape[1]))
        layer = Layer(format, shape, weight_of(next(iter(parts.values()))).dtype, stored)
        order = torch.arange(shape[0], device="cpu").roll(shape[0] // 2 * names.is_swapped(path))
        for ours, index in zip(parts, order.split(list(sizes)), strict=True):
            contents.layers[ours] = rows.take(layer, index)
    if not contents.layers:
        raise ValueError("it has no quantized layer, in narrowlab's layout or in ComfyUI's")
    take_plain(contents, _renamed(tensors, names, wanted), wanted)
    return contents


def _names_in(tensors: Tensors, skeleton: nn.Module, wanted: Tensors) -> Architecture:
    """ComfyUI's, unless the file has the skeleton's own, as those of the first release do."""
    names = architecture_of(skeleton) or OWN_NAMES
    for name in [*names.unused, *(flag for flag, _ in names.flags)]:
        tensors.pop(name, None)
    own, theirs = (len(tensors.keys() & known) for known in (wanted, names.groups(wanted)))
    return names if theirs >= own else OWN_NAMES


def _renamed(tensors: Tensors, names: Architecture, wanted: Tensors) -> Tensors:
    """The unquantized tensors under the skeleton's names. Any that it lacks keep theirs."""
    groups, renamed = names.groups(wanted), {}
    for name, tensor in tensors.items():
        older = name.removesuffix("weight") + "scale"  # FLUX's norms have both names
        parts = groups.get(name) or groups.get(older) or [name]
        tensor = tensor.roll(len(tensor) // 2, 0) if names.is_swapped(name) else tensor
        if len(parts) == 1:
            renamed[parts[0]] = tensor
        elif tensor.shape[:1] != (sum(sizes := [len(wanted[part]) for part in parts]),):
            raise ValueError(f"it is for another model: {name} is {tuple(tensor.shape)} there")
        else:
            renamed |= {
                part: one.clone() for part, one in zip(parts, tensor.split(sizes), strict=True)
            }
    return renamed


def _take_markers(tensors: Tensors, metadata: dict[str, str], prefix: str) -> dict[str, Any]:
    """Markers by layer, from all three places that they can be."""
    markers: dict[str, Any] = {}
    if (legacy := tensors.pop("scaled_fp8", None)) is not None:
        for name in list(tensors):
            path, _, key = name.rpartition(".")
            if key in LEGACY_NAMES:
                tensors[join(path, LEGACY_NAMES[key])] = tensors.pop(name)
                dtypes = legacy.dtype, tensors.get(join(path, "weight"), legacy).dtype
                e5m2 = torch.float8_e5m2 in dtypes
                markers[path] = {
                    "format": "float8_e5m2" if e5m2 else "float8_e4m3fn",
                    "full_precision_matrix_mult": legacy.numel() == 2,
                }
    try:
        layers = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
        markers |= {path.removeprefix(prefix): fields for path, fields in layers.items()}
        for name in list(tensors):
            path, _, key = name.rpartition(".")
            if key == "comfy_quant":
                markers[path] = json.loads(bytes(tensors.pop(name).tolist()))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"its quantization markers are damaged ({error})") from None
    return markers


def _take_tensors(marker: Marker, entries: Entries, shape: Shape) -> Tensors:
    n, k = shape
    if marker.format == "nvfp4":
        codes = entries.codes("weight", (n + -n % 16, (k + -k % 16) // 2), torch.uint8)[:n]
        blocks = ceil_div(k, nvfp4.BLOCK)
        swizzled = entries.codes("weight_scale", padded_shape(n, blocks), torch.float8_e4m3fn)
        stored = {
            "codes": (codes << 4) | (codes >> 4),
            "block_scales": unswizzle(swizzled, n, blocks),
            "scale": entries.floats("weight_scale_2", 1),
        }
    else:
        if marker.format == "convrot_w4a4":
            codes = _offset_nibbles(entries.codes("weight", (n, k // 2), torch.int8), entries.path)
        elif marker.format == "int8_tensorwise":
            codes = entries.codes("weight", shape, torch.int8).view(torch.int8)
        else:
            codes = entries.codes("weight", shape, getattr(torch, marker.format))
        stored = {"codes": codes, "scales": entries.floats("weight_scale", n)}
    if EXTRAS["gains"] in entries:
        stored["gains"] = entries.floats(EXTRAS["gains"], k)
    if EXTRAS["input_scale"] in entries:
        stored["input_scale"] = entries.floats(EXTRAS["input_scale"], 1)[0]
    return stored


def _offset_nibbles(packed: Tensor, path: str) -> Tensor:
    nibbles = packing.unpack_bits(packed, 4, packed.shape[1] * 2)
    if bool((nibbles == 8).any()):
        raise ValueError(f"layer {path!r} holds the code −8, outside convrot_w4a4's grid of ±7")
    return codecs.PackedRows(4).pack((nibbles << 4).view(torch.int8) >> 4)
