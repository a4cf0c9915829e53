"""Compiling `csrc/` with NVRTC at first use, and keeping the results on disk."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from narrowlab.runtime import binaries
from narrowlab.runtime.binaries import BuildFailed
from narrowlab.runtime.paths import bundled
from narrowlab.runtime.target import Capability, Target

Defines = Mapping[str, Any]  # names, numbers and truth values
EMBEDDED = (87, 101, 110)  # Orin, and Thor under both of its numbers
SIZE_CHECK = """
template <class Kernel> struct Takes;
template <class Argument> struct Takes<void(Argument)> {{ using Type = Argument; }};
static_assert(sizeof(Takes<decltype({name})>::Type) == {size}, "the host packs {size} bytes");
"""


@cache
def why_unavailable() -> str | None:
    try:
        _version()
    except (ImportError, RuntimeError) as error:
        return f"needs NVRTC and cuda-bindings, as a CUDA build of torch brings them ({error})"
    return None


def architecture(wanted: Capability, real: Capability, known: Iterable[int]) -> str:
    """The newest of the `known` targets, up to `wanted`, in a form that a `real` card runs.

    Machine code runs within its major version, unless it is for an embedded GPU. Beyond that
    version, the driver compiles PTX.
    """
    usable = [one for one in known if one not in EMBEDDED or divmod(one, 10) == real]
    number = max(one for one in usable if divmod(one, 10) <= wanted)
    if number // 10 != real[0]:
        return f"compute_{number}"
    return "sm_90a" if number == 90 else f"sm_{number}"  # "a" has wgmma


def binary(name: str, defines: Defines, target: Target, argument_bytes: int) -> bytes:
    """`csrc/{name}.cu`, if its kernel's one argument has that size. Needs no GPU."""
    from cuda.bindings import nvrtc

    source, headers = _sources(name)
    source += SIZE_CHECK.format(name=name, size=argument_bytes).encode()
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    chosen = architecture(target.instructions, target.real, known)
    flags = ["--std=c++17", f"--gpu-architecture={chosen}"]
    flags += [f"-D{key}={v if type(v) is str else int(v)}" for key, v in sorted(defines.items())]
    ingredients = source, headers, flags, _version()
    return binaries.cached(
        name, ".bin", ingredients, lambda: _compile(name, source, headers, flags)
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
            raise BuildFailed(f"cannot be compiled from {name}.cu with {flags}:\n{log.decode()}")
        (size,), get = _checked(nvrtc.nvrtcGetCUBINSize(program)), nvrtc.nvrtcGetCUBIN
        if not size:  # a virtual architecture has no machine code
            (size,), get = _checked(nvrtc.nvrtcGetPTXSize(program)), nvrtc.nvrtcGetPTX
        _checked(get(program, code := b" " * size))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    status, *values = returned
    if status:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return values
