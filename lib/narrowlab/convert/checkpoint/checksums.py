"""CRC-32s that show a damaged copy. A checkpoint that has none loads unchecked."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from narrowlab.formats.base import Tensors
from narrowlab.results.atomic import write_text

KEY = "narrowlab_crc32"  # in a file's metadata, by tensor
FILE = f"{KEY}.json"  # in a folder, by file, since transformers writes the metadata there
SHARDS = "*model*.safetensors"  # as transformers and diffusers name them
BLOCK = 1 << 20

Part = TypeVar("Part")


def of_tensor(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0


def of_file(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def as_metadata(tensors: Tensors) -> dict[str, str]:
    return {KEY: json.dumps({name: of_tensor(one) for name, one in tensors.items()})}


def check_tensors(tensors: Tensors, metadata: Mapping[str, str]) -> None:
    _check(tensors, metadata.get(KEY, "{}"), of_tensor, f"the metadata entry {KEY}")


def write_beside(folder: Path) -> None:
    sums = {file.name: of_file(file) for file in sorted(folder.glob(SHARDS))}
    write_text(folder / FILE, json.dumps(sums))


def check_shard(file: Path, metadata: Mapping[str, str]) -> None:
    if KEY not in metadata and (listed := file.with_name(FILE)).is_file():
        _check({file.name: file}, listed.read_bytes(), of_file, FILE)


def _check(
    parts: Mapping[str, Part], text: str | bytes, of: Callable[[Part], int], where: str
) -> None:
    try:
        stored = dict(json.loads(text))
    except (TypeError, ValueError):
        raise ValueError(f"damaged: {where} does not hold checksums") from None
    for name, part in parts.items():
        if name in stored and of(part) != stored[name]:
            raise ValueError(
                f"damaged: {name} does not match its checksum; copy it again, or if it was "
                f"edited on purpose, remove {where}"
            )
