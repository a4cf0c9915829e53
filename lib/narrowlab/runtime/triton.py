"""Triton as a compiler alone: its kernels are loaded and launched as those of `csrc/` are.

Triton's own launcher costs the host more, and has to be built by a C compiler.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from narrowlab.runtime.binaries import BuildFailed
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA, HOPPER
from narrowlab.runtime.kernel import Kernel, Struct, TensorMap
from narrowlab.runtime.stand_in import StandIn
from narrowlab.runtime.target import Target

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
}
WITH_FP8 = TYPES | {torch.uint8: TYPES[torch.float8_e4m3fn]}
SWIZZLES = (0, 32, 64, 128)  # in bytes, by Triton's code
# A parameter's type in Triton, its fields in a `Struct`, and whether it is a multiple of 16.
Parameter = tuple[str, str, bool]
ABSENT: Parameter = ("constexpr", "", False)


def launch(
    plan: PlanBuilder,
    function: Any,
    grid: tuple[int, int],
    values: tuple[Any, ...],  # its first arguments
    constants: Mapping[str, Any],  # the others, and options such as num_warps
    strided: bool = False,
    fp8: bool = False,  # its uint8 tensors are E4M3
) -> None:
    parameters: list[Parameter] = []
    types = WITH_FP8 if fp8 else TYPES
    for name, value in zip(function.arg_names, values, strict=False):
        if type(value) is StandIn:
            parameters.append(
                ("*" + types[value.dtype], "P", not strided or plan.is_aligned(value))
            )
        elif type(value) is int:
            is_round = value % 16 == 0 and name not in function.do_not_specialize
            parameters.append(("i32", "i", is_round) if value < 2**31 else ("i64", "q", is_round))
        elif type(value) is TensorMap:
            box = [value.box_rows, value.box_columns]
            parameters.append((f"tensordesc<{types[value.matrix.dtype]}{box}>", "Tiiqq", False))
        else:
            parameters.append(ABSENT if value is None else ("fp32", "f", False))
    kernel, maps = _compiled(plan.target, function.fn, *parameters, **constants)
    packed, remaining = list[Any](), iter(maps)
    for value in values:
        if type(value) is TensorMap:
            matrix = value.matrix
            packed += TensorMap(matrix, *next(remaining)), *matrix.shape, matrix.shape[1], 1
        elif value is not None:
            packed.append(value)
    plan.launch(
        kernel, grid, *packed, *[None] * (len(kernel.starts) - len(packed)), strided=strided
    )


@cache
def _compiled(
    target: Target, source: Any, *parameters: Parameter, **constants: Any
) -> tuple[Kernel, list[tuple[int, ...]]]:
    """With it, how it wants each tensor map. The `source` is quicker to hash than its function."""
    function = source.__globals__[source.__name__]
    given = dict(zip(function.arg_names, parameters, strict=False))
    signature = {name: given.get(name, ABSENT)[0] for name in function.arg_names}
    fixed = {key: constants.pop(key, None) for key in signature if signature[key] == ABSENT[0]}
    hints = {(i,): [["tt.divisibility", 16]] for i, one in enumerate(parameters) if one[2]}
    # A Hopper card that imitates a later one must keep off its own wgmma.
    major, minor = (
        ADA if target.instructions == HOPPER != target.capability else target.instructions
    )
    gpu = GPUTarget("cuda", 10 * major + minor, 32)
    try:
        made = triton.compile(ASTSource(function, signature, fixed, hints), gpu, constants)
    except Exception as error:
        raise BuildFailed(f"cannot be compiled by Triton ({error})") from error
    facts, ptx = made.metadata, made.asm["ptx"]
    arguments = _arguments("".join(one[1] for one in parameters), ptx)
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise BuildFailed("asks for Triton's scratch memory")
    binary = made.asm["cubin"] if major == target.real[0] else ptx.encode()
    layout = arguments, tuple(arguments.starts), 32 * facts.num_warps, facts.shared
    maps = [
        (*one["block_size"], one["elem_size"], SWIZZLES[one["swizzle"]], 128)
        for one in facts.tensordesc_meta or ()
    ]
    return Kernel(facts.name, binary, target, *layout), maps


def _arguments(fields: str, ptx: str) -> Struct:
    """Checked against the kernel's, to which Triton adds pointers to its scratch memory."""
    declared = ptx.partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param[^,]*? \.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in found]
    arguments = Struct(fields.ljust(len(sizes), "P"))
    if arguments.sizes != sizes:
        raise BuildFailed(f"takes arguments of {sizes} bytes, and is given {arguments.sizes}")
    return arguments
