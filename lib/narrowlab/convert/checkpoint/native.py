"""narrowlab's own layout: tensors under their state-dict names, described in the file's header."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt, ValidationError

from narrowlab.convert.checkpoint.contents import Contents, Layer, join
from narrowlab.formats.base import Format, Tensors
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import resolve
from narrowlab.nn.owner import MATRIX
from narrowlab.nn.stored import placeholder
from narrowlab.results.wording import first_problem

HEADER_KEY = "narrowlab"
VERSION = 1


class LayerEntry(BaseModel):
    format: str
    shape: tuple[PositiveInt, PositiveInt]
    dtype: Literal["bfloat16", "float16", "float32", "float64"]
    tensors: list[str]
    tied_to: str | None = None  # the earlier layer under whose name they are stored


class Header(BaseModel):
    version: Literal[1]
    layers: dict[str, LayerEntry]
    aliases: dict[str, str]


def write(contents: Contents, model: object = None) -> tuple[Tensors, dict[str, str]]:
    tensors, entries = dict(contents.plain), {}
    for path, layer in contents.layers.items():
        stem = join(path, layer.format.prefix)
        if layer.tied_to is None:
            tensors |= {stem + key: tensor for key, tensor in layer.tensors.items()}
        # So that another loader refuses the file, instead of leaving a random weight.
        dense = path.rpartition(".")[0] if layer.is_owned else path
        tensors[path if layer.is_stack else join(dense, "weight")] = placeholder(
            layer.shape[1:], layer.dtype
        )
        entries[path] = {
            "format": layer.format.name,
            "shape": layer.shape,
            "dtype": str(layer.dtype).removeprefix("torch."),
            "tensors": list(layer.tensors),
            "tied_to": layer.tied_to,
        }
    header = Header.model_validate(
        {"version": VERSION, "layers": entries, "aliases": contents.aliases}
    )
    return tensors, {HEADER_KEY: header.model_dump_json(exclude_none=True)}


def read(tensors: Tensors, metadata: dict[str, str], custom: Mapping[str, Format]) -> Contents:
    header = _header(metadata[HEADER_KEY])
    contents = Contents(plain=tensors, aliases=header.aliases)
    for path, entry in header.layers.items():
        format = _format(entry.format, custom)
        stem = join(path, format.prefix)
        for weight in (path, join(path, "weight"), path.removesuffix(MATRIX) + "weight"):
            if weight in tensors and not tensors[weight].numel():  # a placeholder
                del tensors[weight]
        if entry.tied_to in contents.layers:
            contents.layers[path] = replace(contents.layers[entry.tied_to], tied_to=entry.tied_to)
            continue
        if absent := [stem + key for key in entry.tensors if stem + key not in tensors]:
            raise ValueError(f"it lacks the tensor {absent[0]}")
        stored = {key: tensors.pop(stem + key) for key in entry.tensors}
        contents.layers[path] = Layer(format, entry.shape, getattr(torch, entry.dtype), stored)
    return contents


def _header(text: str) -> Header:
    try:
        fields = json.loads(text)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"it has checkpoint version {version}, and this narrowlab reads up to {VERSION}; "
                "upgrade narrowlab"
            )
        return Header.model_validate(fields)
    except json.JSONDecodeError as error:
        raise ValueError(f"its header is not JSON ({error})") from None
    except ValidationError as error:
        raise ValueError(f"its header is damaged ({first_problem(error)})") from None


def _format(name: str, custom: Mapping[str, Format]) -> Format:
    try:
        format = custom.get(name) or resolve(name)
    except ValueError:
        format = None
    if format is None or isinstance(format, Library):
        raise ValueError(
            f"it uses the format {name!r}, which is not built in; "
            "pass its object, as in nl.load(skeleton, path, formats=[my_format])"
        )
    return format
