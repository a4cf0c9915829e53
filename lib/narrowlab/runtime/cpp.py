"""Compiling the C++ of `csrc/` at first use, for one instruction set, and loading it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from narrowlab.runtime import binaries
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.paths import bundled

FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-pthread"]
INSTRUCTION_SETS = {  # widest first
    "avx512": ["-mavx512f", "-mavx512bw", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "portable": [],
}
# Each with the set that it extends, its name among torch's capabilities, and its further flags.
EXTENSIONS = {
    "avx512_vnni": ("avx512", "avx512_vnni", ["-mavx512vnni", "-mprefer-vector-width=512"]),
    "neon_dot": ("portable", "dot", ["-march=armv8.2-a+dotprod"]),
}


@cache
def instruction_sets() -> list[str]:
    """Those that torch uses here, so that ATEN_CPU_CAPABILITY holds both to the same."""
    names, widest = list(INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(widest) if widest in names else -1 :]


def has(instruction_set: str) -> bool:
    if instruction_set not in EXTENSIONS:
        return instruction_set in instruction_sets()
    base, capability, _ = EXTENSIONS[instruction_set]
    return has(base) and bool(torch.cpu.get_capabilities().get(capability))


def flags_for(instruction_set: str) -> list[str]:
    base, _, further = EXTENSIONS.get(instruction_set, (instruction_set, "", []))
    return [*INSTRUCTION_SETS[base], *further]


def compiler() -> list[str]:
    named = os.environ.get("CXX", "").strip()
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named!r}, which was not found" if named else "none is on the PATH"
    raise Unavailable(f"needs a C++ compiler, and {missing}; install g++ or clang++, or set CXX")


def library(name: str, instruction_set: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """`csrc/{name}.cpp`, loaded. Raises `Unavailable`."""
    if not has(instruction_set):
        raise Unavailable(f"needs {instruction_set}, which torch does not use on this CPU")
    source = bundled("csrc") / f"{name}.cpp"
    command = [*compiler(), *FLAGS, *flags_for(instruction_set), *flags, "-shared", "-fPIC"]
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
    ingredients = texts, command, _run([*compiler(), "--version"]), platform.platform()
    try:
        with TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}_{instruction_set}.so"
            path.write_bytes(
                binaries.cached(name, ".so", ingredients, lambda: _build(command, source, path))
            )
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"cannot be loaded ({error})") from None


def _build(command: list[str], source: Path, target: Path) -> bytes:
    """With OpenMP where it can be had. On macOS a second copy beside torch's would abort."""
    command = [*command, str(source), "-o", str(target)]
    try:
        _run([*command, "-fopenmp"] if sys.platform == "linux" else command)
    except Unavailable:
        _run(command)
    return target.read_bytes()


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unavailable(
            f"needs a C++ compiler, and {command[0]} does not run ({error})"
        ) from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise Unavailable(f"cannot be built by the C++ compiler {command[0]} ({cause.strip()})")
    return done.stdout
