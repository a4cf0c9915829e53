"""Writing a transformers model as a compressed-tensors folder."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.convert.checkpoint import checksums
from narrowlab.convert.checkpoint.contents import Layer, gather, join
from narrowlab.formats.base import Tensors
from narrowlab.formats.registry import BF16
from narrowlab.integrations.compressed.schemes import EXPORTED, why_not_exported
from narrowlab.integrations.pretrained.saving import with_config
from narrowlab.nn.dense import is_conv1d_class, is_linear
from narrowlab.nn.joinable import siblings
from narrowlab.nn.owner import MatrixOwner, quantized_layers, tied_layers
from narrowlab.nn.quantized import Quantized
from narrowlab.numerics import nvfp4
from narrowlab.numerics.minifloat import decode_e4m3
from narrowlab.numerics.swizzle import unswizzle
from narrowlab.results.atomic import blaming, scratch_in
from narrowlab.results.wording import few

NEGLIGIBLE = 2**-9  # a change to a weight that is no more than rounding it to bf16


def write(model: Any, folder: Path) -> None:
    """Nothing in `folder` changes until all the files have been written."""
    if not hasattr(model, "all_tied_weights_keys"):
        raise ValueError(
            f"compressed-tensors is for transformers' models, not {type(model).__name__}; "
            "if it has adapters, call nl.merge_lora first"
        )
    if folder.is_file():
        raise NotADirectoryError(f"cannot write {folder}: it is a file; name a folder")
    matrices = quantized_layers(model)
    decoded = _to_decode(model, matrices)
    formats = {name: one.format.name for name, one in matrices.items() if name not in decoded}
    _check(model, matrices, formats)
    contents = gather(model)
    tensors = {name: one for name, one in contents.plain.items() if name not in contents.transient}
    ties = tied_layers(matrices)
    for name in decoded - ties.keys():
        module, weight = model.get_submodule(name), matrices[name].decode().cpu()
        weight = weight.T.contiguous() if is_conv1d_class(module.dense_class) else weight
        tensors[join(name, "weight")] = weight.view(getattr(module, "weight_shape", weight.shape))
    layers = {name: contents.layers[name] for name in formats}
    _share_scales(layers)
    for name, layer in layers.items():
        tensors |= {join(name, key): one for key, one in _tensors(layer).items()}
    if lost := sorted(name for name in decoded if matrices[name].format is not BF16):
        warnings.warn(
            f"written decoded, since servers quantize only linear layers: {few(lost)}", stacklevel=3
        )
    twin = with_config(model, _config(model, formats))
    vars(twin).pop("_weight_conversions", None)  # the original names, whatever it was loaded from
    with blaming(folder), scratch_in(folder) as scratch:
        type(model).save_pretrained(twin, scratch, state_dict=tensors)
        checksums.write_beside(scratch)
        written = [file.replace(folder / file.name) for file in list(scratch.iterdir())]
    for pattern in ("model.safetensors*", "model-*-of-*.safetensors"):  # a server reads them all
        for stale in set(folder.glob(pattern)).difference(written):
            stale.unlink()


def _to_decode(model: nn.Module, matrices: dict[str, Quantized]) -> set[str]:
    """Embeddings, the heads that are tied to them, convolutions, and what is in 16 bits anyway."""
    owners = {name for name in matrices if isinstance(model.get_submodule(name), MatrixOwner)}
    tied = {name for pair in tied_layers(matrices).items() for name in pair}
    return owners | tied | {name for name in matrices if matrices[name].format is BF16}


def _check(model: nn.Module, matrices: dict[str, Quantized], formats: dict[str, str]) -> None:
    from narrowlab.integrations.compressed.names import rearranged  # which needs transformers

    linears = {name for name, module in model.named_modules() if is_linear(module)}
    if adapted := sorted(name for name in linears if name.endswith(".base_layer")):
        raise ValueError(f"cannot write {adapted[0]} with its adapter; call nl.merge_lora first")
    if not formats:
        raise ValueError("the model has no quantized linear layer; use save_pretrained")
    moved = rearranged(model, list(formats))
    for name in formats:
        matrix = matrices[name]
        reason = why_not_exported(matrix.format, matrix.in_features)
        if is_conv1d_class(matrix.dense_class):
            reason = "it does not quantize GPT-2's Conv1D"
        if name in moved:
            reason = "the original checkpoint arranges this weight otherwise; exclude the layer"
        if "gains" in matrix.tensors:
            reason = "it has no counterpart of ComfyUI's pre_quant_scale"
        family = {one: formats.get(one, "dense") for one in siblings(name) if one in linears}
        if not reason and len(set(family.values())) > 1:
            found = ", ".join(f"{one.rpartition('.')[2]} is {its}" for one, its in family.items())
            reason = f"vLLM and SGLang join layers that must have one format, and here {found}"
        if reason:
            raise ValueError(f"cannot write {name} as compressed-tensors: {reason}")


def _share_scales(layers: dict[str, Layer]) -> None:
    """Give NVFP4 layers plain block scales, and those that a server joins one tensor scale."""
    narrow = {name: layer for name, layer in layers.items() if layer.format.name == "w4a16"}
    largest = {
        name: max(
            (narrow[one].tensors["scales"] for one in siblings(name) if one in narrow), key=float
        )
        for name in narrow
    }
    errors = {}
    for name, layer in narrow.items():
        (n, k), codes, scale = layer.shape, layer.tensors["codes"], largest[name]
        blocks = unswizzle(layer.tensors["block_scales"], n, k // nvfp4.BLOCK)
        if (ratio := layer.tensors["scales"] / scale) != 1:
            codes, blocks, errors[name] = _rescaled(codes, blocks, ratio)
        layer.tensors = {"codes": codes, "block_scales": blocks, "scales": scale}
    if moved := [name for name, error in errors.items() if error > NEGLIGIBLE]:
        warnings.warn(
            f"sharing a tensor scale moved the weights of {few(moved)} by up to "
            f"{max(errors.values()):.1%}; layers fresh from nl.quantize share one without that",
            stacklevel=4,
        )


def _rescaled(codes: Tensor, blocks: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor, float]:
    """The codes and block scales of a weight times `ratio`, and their relative error."""
    wanted = decode_e4m3(blocks) * ratio
    shifted = wanted.to(torch.float8_e4m3fn).view(torch.uint8)
    if not (inexact := decode_e4m3(shifted) != wanted).any():
        return codes, shifted, 0.0
    weight = nvfp4.decode(codes, blocks) * ratio
    new_codes, new_blocks = nvfp4.encode(weight, search=True)
    codes = torch.where(inexact.repeat_interleave(nvfp4.BLOCK // 2, 1), new_codes, codes)
    blocks = torch.where(inexact, new_blocks, shifted)
    return codes, blocks, float((nvfp4.decode(codes, blocks) - weight).norm() / weight.norm())


def _tensors(layer: Layer) -> Tensors:
    codes, scales = layer.tensors["codes"], layer.tensors["scales"]
    packing = EXPORTED[layer.format.name].format
    if packing == "nvfp4-pack-quantized":
        return {
            "weight_packed": codes,
            "weight_scale": layer.tensors["block_scales"].view(torch.float8_e4m3fn),
            "weight_global_scale": 1 / scales,
        }
    scales = scales.view(len(codes), -1)
    if packing == "pack-quantized":  # four-bit codes have their offset already
        unsigned = codes.view(torch.uint8) ^ 128 if codes.dtype == torch.int8 else codes
        shape = torch.tensor(layer.shape, device="cpu")
        packed = unsigned.view(torch.int32)
        return {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}
    weight = codes.view(torch.float8_e4m3fn) if packing == "float-quantized" else codes
    return {"weight": weight, "weight_scale": scales}


def _config(model: nn.Module, formats: dict[str, str]) -> dict[str, Any]:
    names = defaultdict(list)
    for name, format in formats.items():
        names[format].append(name)
    # A server would take stacked experts for quantized too, if the target were a class.
    is_uniform = len(names) == 1 and all(one.ndim < 3 for one in model.parameters())
    groups = [
        EXPORTED[format].model_dump(exclude_none=True)
        | {"targets": ["Linear"] if is_uniform else layers}
        for format, layers in names.items()
    ]
    packings = {group["format"] for group in groups}
    owned = {one.matrix for one in model.modules() if isinstance(one, MatrixOwner)}
    linears = [name for name, one in model.named_modules() if is_linear(one) and one not in owned]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for name in linears if name not in formats],
    }
