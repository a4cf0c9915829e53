"""Versions, the device, and which low-precision features work on it, found by running them."""

import platform
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import narrowlab
from narrowlab.bench.ceilings import fp4_product
from narrowlab.results.wording import describe
from narrowlab.runtime import device as devices

WORKS = "works"


def environment(device: torch.device) -> dict[str, Any]:
    versions = {"narrowlab": narrowlab.__version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "triton", "torchao", "optimum-quanto")}
    versions["CUDA"] = torch.version.cuda or "not in this build of torch"
    facts = {
        "date": now(),
        "device": devices.name(device),
        "system": f"{platform.system()} {platform.machine()}",
        "memory_bytes": devices.memory_bytes(device),
        "cache_bytes": devices.cache_bytes(device),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        facts["capability"] = "{}.{}".format(*devices.capability(device))
    elif device.type == "cpu":
        facts["capability"] = torch.backends.cpu.get_cpu_capability()
    features = {name: _attempt(probe, device) for name, probe in PROBES.items()}
    return facts | {"versions": versions, "features": features}


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _attempt(probe: Callable[[torch.Tensor], object], device: torch.device) -> str:
    try:
        probe(torch.ones(128, 128, device=device))
        devices.synchronize(device)
    except Exception as error:
        return describe(error)
    return WORKS


def _expect(value: torch.Tensor, expected: float) -> None:
    if not bool((value.float() == expected).all()):
        raise ArithmeticError(f"it ran, but did not give {expected}")


def _fp8_gemm(ones: torch.Tensor) -> None:
    codes, scale = ones.to(torch.float8_e4m3fn), ones[0, 0]
    _expect(torch._scaled_mm(codes, codes.T, scale, scale, out_dtype=torch.bfloat16), len(ones))


def _fp4_type(ones: torch.Tensor) -> None:
    _expect(ones.to(torch.uint8).view(torch.float4_e2m1fn_x2).clone().view(torch.uint8), 1)


def _torchao_extensions(ones: torch.Tensor) -> None:
    """Every name resolves under `torch.ops.torchao`, so only loading the libraries tells."""
    import torchao

    libraries = sorted(Path(torchao.__file__).parent.glob("_C*.so"))
    if not libraries:
        raise ImportError("this build of torchao has none")
    for library in libraries:
        try:
            torch.ops.load_library(str(library))
        except OSError:
            raise ImportError(f"{library.name} does not load with this torch and Python") from None


PROBES: dict[str, Callable[[torch.Tensor], object]] = {
    "FP8 type": lambda ones: _expect(ones.to(torch.float8_e4m3fn), 1),
    "FP8 GEMM": _fp8_gemm,
    "FP4 type": _fp4_type,
    "FP4 GEMM": lambda ones: _expect(fp4_product(ones * 6, ones * 6)(), 36 * len(ones)),
    "int8 GEMM": lambda ones: _expect(torch._int_mm(ones.char(), ones.char().T), len(ones)),
    "torchao extensions": _torchao_extensions,
}
