"""Compiling `csrc/` with NVRTC at first use, and keeping the results on disk."""

import hashlib
import os
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from narrowlab.results.atomic import replacing
from narrowlab.runtime.paths import bundled

Defines = Mapping[str, int | str]
DIGEST_BYTES = 32


@cache
def why_unavailable() -> str | None:
    try:
        _version()
    except (ImportError, RuntimeError) as error:
        return f"needs NVRTC and cuda-bindings, as a CUDA build of torch brings them ({error})"
    return None


def cache_folder() -> Path:
    if folder := os.environ.get("NARROWLAB_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowlab"


def cubin(name: str, defines: Defines, capability: tuple[int, int]) -> bytes:
    """`csrc/{name}.cu` as machine code. Needs no GPU."""
    source, headers = _sources(name)
    flags = ["--std=c++17", "--gpu-architecture=sm_{}{}".format(*capability)]
    flags += [f"-D{key}={value}" for key, value in sorted(defines.items())]
    key = hashlib.sha256(repr((source, headers, flags, _version())).encode()).hexdigest()
    path = cache_folder() / f"{name}-{key[:32]}.cubin"
    if binary := _read(path):
        return binary
    binary = _compile(name, source, headers, flags)
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(binary + hashlib.sha256(binary).digest())
    except OSError as error:
        warnings.warn(
            f"kernels are compiled anew in each process, since {path.parent} cannot be written "
            f"({error.strerror}); set NARROWLAB_CACHE to another folder",
            stacklevel=1,
        )
    return binary


def _read(path: Path) -> bytes | None:
    """The driver trusts what it is given, so a damaged file counts as absent."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    binary, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


@cache
def _sources(name: str) -> tuple[bytes, dict[bytes, bytes]]:
    folder = bundled("csrc")
    headers = {path.name.encode(): path.read_bytes() for path in sorted(folder.glob("*.cuh"))}
    return (folder / f"{name}.cu").read_bytes(), headers


@cache
def _version() -> list[int]:
    from cuda.bindings import nvrtc

    return _checked(nvrtc.nvrtcVersion())


def _compile(name: str, source: bytes, headers: dict[bytes, bytes], flags: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    texts, names = list(headers.values()), list(headers)
    created = nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), len(names), texts, names)
    (program,) = _checked(created)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [one.encode() for one in flags])
        if status:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))[0]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile {name}.cu with {flags}:\n{log.decode()}")
        binary = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))[0]
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    status, *values = returned
    if status:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return values
