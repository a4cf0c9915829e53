"""The C++ kernels of `csrc/` as implementations, one for each instruction set."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.ops.dispatch import Impl, require
from narrowlab.runtime import cpp
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.builder import PlanBuilder

FLOATS = (torch.float32, torch.bfloat16)  # torch converts any other type
# The instruction sets that each is written for, fastest first, and its own flags.
LIBRARIES = {
    "codebook_cpu": (("avx512", "avx2", "portable"), []),
    "int8_cpu": (
        ("avx512_vnni", "avx2", "neon_dot", "portable"),
        ["-ffp-contract=off", "-fno-trapping-math"],
    ),
}


def impls(
    name: str,
    function: Callable[..., Any],
    skips: Callable[..., bool] | None = None,
    emulated: bool = False,
) -> list[Impl]:
    """`function` takes an instruction set, and then the op's arguments."""

    def planner(instruction_set: str, plan: PlanBuilder, out: Any, *rest: Any) -> None:
        require(not (skips and skips(plan.target, *rest)), "does not take these types")
        plan_call(name, instruction_set, function, plan, out, *rest)

    return [Impl(one, partial(planner, one), skips, emulated, "cpu") for one in LIBRARIES[name][0]]


def plan_call(
    name: str,
    instruction_set: str,
    function: Callable[..., Any],
    plan: PlanBuilder,
    out: Any,
    *rest: Any,
) -> None:
    library(name, instruction_set)
    plan.call(function, instruction_set, *plan.dense(rest), into=out)


def library(name: str, instruction_set: str) -> ctypes.CDLL:
    if isinstance(built := _built(name, instruction_set), str):
        raise Unavailable(built)
    return built


@cache
def _built(name: str, instruction_set: str) -> ctypes.CDLL | str:
    """Or why there is none, so that a build fails only once."""
    try:
        return cpp.library(name, instruction_set, LIBRARIES[name][1])
    except Unavailable as error:
        return str(error)


def readable(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dtype in FLOATS else tensor.float()


def call_int8(
    instruction_set: str, function: str, tensors: Sequence[Tensor | None], *sizes: int
) -> None:
    """One of those in `csrc/int8_cpu.cpp`."""
    addresses = array("Q", [0 if one is None else one.data_ptr() for one in tensors])
    numbers = array("q", [torch.get_num_threads(), *sizes])
    if not getattr(library("int8_cpu", instruction_set), function)(
        addresses.tobytes(), numbers.tobytes()
    ):
        raise MemoryError("the CPU kernel could not allocate its buffers")
