"""Opening a safetensors file. The caller's error names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from narrowlab.convert.checkpoint.checksums import check_shard, check_tensors
from narrowlab.formats.base import Tensors


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise FileNotFoundError(f"cannot load {file}: there is no such file")
    try:
        with safe_open(file, "pt") as handle:
            check_shard(file, handle.metadata() or {})
            yield handle
    except SafetensorError as error:
        raise ValueError(f"truncated, or not safetensors ({error})") from None


def read_file(file: Path) -> tuple[Tensors, dict[str, str]]:
    """Its tensors and metadata. The copies are aligned, and outlive a change to the mapped file."""
    with opened(file) as handle:
        names = handle.keys()
        tensors = {name: handle.get_tensor(name).clone() for name in names}
        metadata = handle.metadata() or {}
    check_tensors(tensors, metadata)
    return tensors, metadata
