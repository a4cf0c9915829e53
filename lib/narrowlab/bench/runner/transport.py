"""Pickling jobs, with whatever the notebook's cells defined for them."""

import io
import linecache
import sys
from collections.abc import Callable
from functools import _lru_cache_wrapper as Cached
from functools import lru_cache
from importlib import import_module
from operator import attrgetter, call
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch._ops import OpOverload, OpOverloadPacket

from narrowlab.bench.checksum import outside

# In a worker, those of its own `__main__`: torch.compile looks a function's globals up by module.
cell_globals: dict[str, Any] | None = None


def _cell_globals() -> dict[str, Any]:
    return {"__name__": "__main__"} if cell_globals is None else cell_globals


class _CellGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _cell_globals, ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and (context := _compiler_of(value)):
            return call, (context, vars(value)["_torchdynamo_orig_callable"])
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__":
            self.globals_ref.setdefault(id(value.__globals__), _CellGlobals())
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)  # cloudpickle misses those like `torch.ops`
        if isinstance(value, Cached) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _operator, (str(value),)
        # A Triton kernel holds locks and binaries, and is compiled from its source text.
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.JITFunction):
            filename = value.fn.__code__.co_filename
            if value.fn.__module__ != "__main__":
                return value.fn.__qualname__  # importable, so its name is enough
            return _rejit, (value.fn, filename, linecache.getlines(filename))
        return super().reducer_override(value)


def _compiler_of(function: FunctionType) -> Any:
    """What `torch.compile` wrapped a function with. It holds the options, and can be pickled."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if not (frames and hasattr(function, "_torchdynamo_orig_callable")):
        return None
    return next((one for one in outside(function) if isinstance(one, frames.OptimizeContext)), None)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _rejit(function: Callable[..., Any], filename: str, lines: list[str]) -> Any:
    import triton

    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)  # cloudpickle drops it
    return triton.jit(function)


def dumps(job: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(job)
    return stream.getvalue()
