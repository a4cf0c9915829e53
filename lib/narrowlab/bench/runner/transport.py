"""Pickling jobs, with whatever the notebook's cells defined for them."""

import io
import linecache
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch._ops import OpOverload, OpOverloadPacket

# In a worker, those of its own `__main__`: torch.compile looks a function's globals up by module.
cell_globals: dict[str, Any] | None = None


def _cell_globals() -> dict[str, Any]:
    return {"__name__": "__main__"} if cell_globals is None else cell_globals


class _CellGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _cell_globals, ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__":
            self.globals_ref.setdefault(id(value.__globals__), _CellGlobals())
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)  # cloudpickle misses those like `torch.ops`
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
