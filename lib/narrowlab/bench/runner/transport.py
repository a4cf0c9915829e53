"""Pickling jobs, with whatever the notebook's cells defined for them."""

import io
import linecache
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A Triton kernel holds locks and binaries, and is compiled from its source text.
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.JITFunction):
            filename = value.fn.__code__.co_filename
            if value.fn.__module__ != "__main__":
                return value.fn.__qualname__  # importable, so its name is enough
            return _rejit, (value.fn, filename, linecache.getlines(filename))
        return super().reducer_override(value)


def _rejit(function: Callable[..., Any], filename: str, lines: list[str]) -> Any:
    import triton

    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)  # cloudpickle drops it
    return triton.jit(function)


def dumps(job: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(job)
    return stream.getvalue()
