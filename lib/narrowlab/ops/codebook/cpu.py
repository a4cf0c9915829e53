"""Calling `csrc/codebook_cpu.cpp`, which works in fp32. Calls first name an instruction set."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.numerics.minifloat import decode_e4m3
from narrowlab.ops.arguments import expect
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.dispatch import Impl
from narrowlab.runtime import cpp

PROBLEM = struct.Struct("8P5q")  # `Problem` in codebook_cpu.cpp


def impls(target: str, emulated: bool = False) -> list[Impl]:
    """The function `target`, once for each instruction set."""
    return [
        Impl(name, target, partial(_why_not, name), emulated, device="cpu", bound=(name,))
        for name in cpp.INSTRUCTION_SETS
    ]


@cache
def _kernel(instruction_set: str) -> Callable[[bytes], int] | str:
    """Or why there is none, so that a build fails only once."""
    try:
        function = cpp.library("codebook_cpu", instruction_set).codebook_cpu
    except cpp.Unavailable as error:
        return str(error)
    function.argtypes = [ctypes.c_char_p]
    return function


def _why_not(instruction_set: str, first: Tensor, *_: Any) -> str | None:
    if not first.is_cpu:
        return "needs tensors on the CPU"
    kernel = _kernel(instruction_set)
    return kernel if isinstance(kernel, str) else None


@cache
def _e4m3_values() -> Tensor:
    return decode_e4m3(torch.arange(256, dtype=torch.uint8, device="cpu"))


def fill(
    instruction_set: str,
    y: Tensor,
    x: Tensor | None,
    weight: CodebookWeight,
    bias: Tensor | None = None,
    block_scales: Tensor | None = None,
) -> int:
    """Write x·Wᵀ + bias to fp32 `y`, or with no `x`, W. Returns the threads that took part."""
    kernel = _kernel(instruction_set)
    assert not isinstance(kernel, str)
    if bias is not None:  # a layer's may have been replaced by anything
        expect("bias", bias, (weight.n,), bias.dtype, y.device)
    floats = [
        None if part is None else part.float() for part in (weight.centroids, weight.norms, x, bias)
    ]
    parts = weight.indices, *floats[:2], block_scales, _e4m3_values(), *floats[2:], y
    pointers = (0 if part is None else part.data_ptr() for part in parts)
    sizes = 1 if x is None else len(x), weight.n, weight.k, weight.bits, torch.get_num_threads()
    if threads := kernel(PROBLEM.pack(*pointers, *sizes)):
        return threads
    raise MemoryError("the CPU kernel could not allocate its buffers")


def _wide(like: Tensor, rows: int, columns: int, out: Tensor | None = None) -> Tensor:
    if out is not None and out.dtype == torch.float32:
        return out
    return like.new_empty(rows, columns, dtype=torch.float32)


def linear(
    instruction_set: str, x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    fill(instruction_set, y := _wide(x, len(x), weight.n, out), x, weight, bias)
    return y.to(x.dtype) if out is None else out.copy_(y)


def linear_int8(
    instruction_set: str,
    codes: Tensor,
    scales: Tensor,
    weight: CodebookWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The integers are summed in fp32, which is exact up to 2²⁴."""
    assert weight.step is not None
    unscaled = weight._replace(norms=scales.new_ones(weight.n))
    fill(instruction_set, y := _wide(codes, len(codes), weight.n), codes, unscaled)
    y.mul_(scales[:, None] * (weight.norms.float() * weight.step))
    return (y if bias is None else y.add_(bias)).to(dtype)


def decode(instruction_set: str, into: Tensor, weight: CodebookWeight) -> Tensor:
    fill(instruction_set, values := _wide(into, weight.n, weight.k, into), None, weight)
    return into.copy_(values)
