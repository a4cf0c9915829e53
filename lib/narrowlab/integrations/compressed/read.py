"""Reading a compressed-tensors folder into our formats."""

import json
import re
from copy import copy
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from narrowlab.convert.checkpoint.contents import Contents, Layer, join
from narrowlab.convert.checkpoint.files import read_file
from narrowlab.convert.checkpoint.foreign import Entries, take_plain, wanted_tensors
from narrowlab.convert.checkpoint.restore import linear_at
from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.formats.registry import resolve
from narrowlab.integrations.compressed.schemes import Scheme
from narrowlab.nn.dense import shape_of, weight_of
from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import swizzle
from narrowlab.results.wording import first_problem

NEGLIGIBLE = 2**-11  # of a layer's largest scale: fp16's own rounding


class Config(BaseModel):
    config_groups: dict[str, Scheme]
    ignore: list[str] | None = None
    quantization_status: str = "compressed"
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: dict[str, Any] | None = None

    def why_not(self) -> str | None:
        if self.transform_config:
            return "it rotates its layers (transform_config), which narrowlab does not reproduce"
        if self.kv_cache_scheme:
            return "it quantizes the KV cache (kv_cache_scheme), which narrowlab does not"
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            return "its weights are stored sparse (sparsity_config), which narrowlab does not read"
        if self.quantization_status != "compressed":
            return f"its status is {self.quantization_status}; save it with save_compressed=True"
        return None

    def scheme_of(self, name: str, module: nn.Module) -> Scheme | None:
        """A layer's own name goes before a pattern, and that before a class."""
        schemes = {one: group for group in self.config_groups.values() for one in group.targets}
        classes = [kind.__name__ for kind in type(module).__mro__]

        def matching(targets: Any) -> list[str]:
            patterns = sorted(one for one in targets if one.startswith("re:"))
            found = [one for one in patterns if re.match(one.removeprefix("re:"), name)]
            return [one for one in (name, *found, *classes) if one in targets]

        if matching(self.ignore or ()):
            return None
        return next(map(schemes.get, matching(schemes)), None)


def read(folder: Path, skeleton: nn.Module) -> Contents:
    config, contents, schemes = _config(folder / "config.json"), Contents(), {}
    for name, module in skeleton.named_modules():
        if (scheme := config.scheme_of(name, module)) is None:
            continue
        if not isinstance(module, nn.Linear):
            raise ValueError(f"it quantizes {name}, a {type(module).__name__} and no linear layer")
        if (ours := scheme.our_format(k := shape_of(module)[1])) is None:
            raise ValueError(
                f"{name}, with K = {k}, has {scheme}, "
                "which no format of narrowlab's computes exactly"
            )
        schemes[name] = scheme, resolve(ours)
    if not schemes:
        raise ValueError("it is for another model: its schemes name none of this one's layers")
    tensors = _read_shards(folder)
    if hasattr(skeleton, "all_tied_weights_keys"):  # so transformers is installed
        from narrowlab.integrations.compressed.names import renamed

        tensors = renamed(tensors, skeleton)
    for name, (scheme, format) in schemes.items():
        module = linear_at(skeleton, name)
        stored = _take(Entries(tensors, name), scheme, format, shape := shape_of(module))
        contents.layers[name] = Layer(format, shape, weight_of(module).dtype, stored)
    take_plain(contents, tensors | _computed_buffers(skeleton), wanted_tensors(skeleton))
    return contents


def _json(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise FileNotFoundError(f"cannot load {file}: there is no such file")
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.name} is truncated, or not JSON ({error})") from None


def _config(file: Path) -> Config:
    entry = _json(file).get("quantization_config")
    method = entry.get("quant_method") if isinstance(entry, dict) else None
    if method != "compressed-tensors":
        raise ValueError(
            f"the quant_method in {file.name} is {method}, not compressed-tensors; "
            "open this folder with from_pretrained"
        )
    try:
        config = Config.model_validate(entry)
    except ValidationError as error:
        raise ValueError(f"{file.name} is damaged ({first_problem(error)})") from None
    if reason := config.why_not():
        raise ValueError(reason)
    return config


def _read_shards(folder: Path) -> Tensors:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    files = {whole}
    if index.is_file() and not whole.is_file():
        files = {folder / name for name in _json(index).get("weight_map", {}).values()}
    tensors: Tensors = {}
    for file in sorted(files):
        try:
            tensors |= read_file(file)[0]
        except ValueError as error:
            raise ValueError(f"{file.name} is {error}") from None
    return tensors


def _take(entries: Entries, scheme: Scheme, format: Format, shape: Shape) -> Tensors:
    (n, k), weights = shape, scheme.weights
    assert weights is not None
    if "weight_zero_point" in entries and entries.take("weight_zero_point").float().any():
        raise ValueError(f"{entries.path} has zero points, although its scheme is symmetric")
    if "weight_shape" in entries and tuple(entries.take("weight_shape").tolist()) != shape:
        raise ValueError(f"it is for another model: {entries.path} is {shape} here")
    if format.name == "w4a16":
        blocks = entries.codes("weight_scale", (n, k // nvfp4.BLOCK), torch.float8_e4m3fn)
        return {
            "codes": entries.codes("weight_packed", (n, k // 2), torch.uint8),
            "block_scales": swizzle(blocks),
            "scales": 1 / entries.floats("weight_global_scale", 1),
        }
    if weights.type == "float":
        codes = entries.codes("weight", shape, torch.float8_e4m3fn)
    elif "weight_packed" not in entries and weights.num_bits == 8:
        codes = entries.codes("weight", shape, torch.int8).view(torch.int8)
    else:
        words = n, -(-k * weights.num_bits // 32)
        codes = entries.codes("weight_packed", words, torch.int32)
        if weights.num_bits == 4:
            return {"codes": codes, "scales": _group_scales(entries, n, k // format.k_multiple)}
        codes = (codes[:, :k] ^ 128).view(torch.int8)
    padded = nn.functional.pad(codes, (0, format.padded(shape)[1] - k))
    return {"codes": padded, "scales": entries.floats("weight_scale", n)}


def _group_scales(entries: Entries, n: int, groups: int) -> Tensor:
    scales = entries.take("weight_scale").float()
    scales = scales.view(1, 1).expand(n, 1) if scales.numel() == 1 else scales
    if scales.ndim != 2 or len(scales) != n or groups % scales.shape[1]:
        raise ValueError(f"{entries.path}.weight_scale cannot be of shape {tuple(scales.shape)}")
    if not (scales.half() - scales).abs().max() <= NEGLIGIBLE * scales.abs().max():
        raise ValueError(
            f"the scales of {entries.path} do not fit in fp16, in which int4g* has them"
        )
    return scales.half().repeat_interleave(groups // scales.shape[1], 1)


def _computed_buffers(skeleton: Any) -> Tensors:
    """Those of a skeleton on the meta device that no file holds, as transformers computes them."""
    buffers: Tensors = {}
    for path, module in skeleton.named_modules():
        own = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        empty = {key: one for key, one in own.items() if one is not None and one.is_meta}
        if empty and hasattr(skeleton, "_init_weights"):
            twin = copy(module)
            marks = {key: torch.full_like(one, -1, device="cpu") for key, one in empty.items()}
            twin._buffers = module._buffers | {key: one.clone() for key, one in marks.items()}
            with torch.device("cpu"):
                skeleton._init_weights(twin)
            filled = (key for key in marks if not torch.equal(twin._buffers[key], marks[key]))
            buffers |= {join(path, key): twin._buffers[key] for key in filled}
    return buffers
