"""A checksum of a user's own code and data, which is the same in every kernel that defines it."""

import dis
import hashlib
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

import narrowlab
from narrowlab.bench.models.skeleton import PIPELINE_INDEX, folder_of
from narrowlab.convert.checkpoint.checksums import of_file, of_tensor
from narrowlab.nn.storage import leaves

LIBRARIES = [*narrowlab.__path__, sysconfig.get_path("stdlib")]
PLAIN = (str, bytes, int, float, type(None), PurePath, torch.dtype, range)
MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model")
UNSTABLE = ("__module__", "__firstlineno__", "__slotnames__")  # pickling adds the last to a class
OWN = "own"


def checksum(value: Any) -> str | None:
    """None for what holds nothing of the user's, such as a name or one of our formats."""
    words = list(_words(value, {}))
    return _digest(words) if OWN in words else None


def checksum_of_data(value: Any) -> str | None:
    """Of plain values too. None for our own objects, which a run's parameters determine."""
    return None if type(value).__module__.startswith("narrowlab.") else _digest(_words(value, {}))


def checksum_of_model(model: Any) -> str | None:
    """A folder's files, or the Hub's commit, since a result holds only their last name."""
    if not isinstance(model, str | PurePath):
        return checksum(model)
    if folder := folder_of(str(model)):
        parts = folder.glob("*/*") if (folder / PIPELINE_INDEX).exists() else ()
        files = sorted(one for one in (*folder.iterdir(), *parts) if one.suffix in MODEL_FILES)
        return _digest(
            f"{one.relative_to(folder)} {of_file(one)}" for one in files if one.is_file()
        )
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        for name in ("config.json", PIPELINE_INDEX):
            if isinstance(cached := try_to_load_from_cache(str(model), name), str):
                return Path(cached).parent.name
    return None


def _digest(words: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:16]


def _words(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, PLAIN):
        yield repr(value)
    elif id(value) not in seen:
        seen[id(value)] = value
        if isinstance(value, Tensor) or _is_own(value):
            yield OWN
        yield value.__qualname__ if isinstance(value, type | FunctionType) else type(value).__name__
        for part in _parts(value):
            yield from _words(part, seen)


def _is_own(value: Any) -> bool:
    if not isinstance(value, type | FunctionType):
        return False
    if value.__module__ == "__main__":  # even if a library's script has started the process
        return True
    file = getattr(sys.modules.get(value.__module__), "__file__", "")
    file = value.__code__.co_filename if isinstance(value, FunctionType) else file
    is_builtin = value.__module__ in sys.stdlib_module_names
    return not (is_builtin or any(map(Path(file or "").is_relative_to, _libraries(*sys.path))))


@cache
def _libraries(*folders: str) -> list[str]:
    """Packages can be installed into any folder on the path, as by pip's --user or --target."""
    return LIBRARIES + [one for one in folders if one and any(Path(one).glob("*.dist-info"))]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [tuple(value.shape), *(of_tensor(one) for one in leaves(value) if not one.is_meta)]
    if isinstance(value, np.ndarray):
        return [
            value.shape,
            value.tolist() if value.dtype.hasobject else zlib.crc32(value.tobytes()),
        ]
    if isinstance(value, list | tuple | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return sorted(repr(one) for one in value if isinstance(one, PLAIN))
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType) and _is_own(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, outside(value)]
    if isinstance(value, type):
        members = vars(value).items() if _is_own(value) else ()
        return [*value.__bases__, *(pair for pair in members if pair[0] not in UNSTABLE)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BaseModel):  # a run's parameters, which are compared by themselves
        return []
    if isinstance(value, nn.Module) or is_dataclass(value) or _is_own(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    # What a Triton kernel, a decorator, a property or our `Custom` wraps.
    wrapped = ("fn", "__wrapped__", "fget", "func", "definition")
    return [inspect.getattr_static(value, name, None) and getattr(value, name) for name in wrapped]


def outside(function: FunctionType) -> list[Any]:
    """The values of its closure, and of the globals that it reads."""
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not set yet
            values.append(cell.cell_contents)
    return values


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        yield from _global_names(inner)
