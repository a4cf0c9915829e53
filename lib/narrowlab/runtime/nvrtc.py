"""Compiling `csrc/` with NVRTC at first use, and keeping the results on disk."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from narrowlab.runtime import binaries
from narrowlab.runtime.paths import bundled

Defines = Mapping[str, int | str]


@cache
def why_unavailable() -> str | None:
    try:
        _version()
    except (ImportError, RuntimeError) as error:
        return f"needs NVRTC and cuda-bindings, as a CUDA build of torch brings them ({error})"
    return None


def cubin(name: str, defines: Defines, capability: tuple[int, int]) -> bytes:
    """`csrc/{name}.cu` as machine code. Needs no GPU."""
    source, headers = _sources(name)
    target = "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)  # "a" has wgmma
    flags = ["--std=c++17", f"--gpu-architecture={target}"]
    flags += [f"-D{key}={value}" for key, value in sorted(defines.items())]
    ingredients = source, headers, flags, _version()
    return binaries.cached(
        name, ".cubin", ingredients, lambda: _compile(name, source, headers, flags)
    )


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
