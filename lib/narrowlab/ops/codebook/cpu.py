"""Calling `csrc/codebook_cpu.cpp`. Each function is first given an instruction set."""

import struct
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.minifloat import decode_e4m3
from narrowlab.ops import native
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.runtime.builder import PlanBuilder

PROBLEM = struct.Struct("4P" + "Pq" * 4 + "7q")  # `Problem` in codebook_cpu.cpp
LIBRARY = "codebook_cpu"


@cache
def _scale_values(is_fp16: bool) -> Tensor:
    if is_fp16:
        return torch.arange(2**16, device="cpu").short().view(torch.float16).float()
    return decode_e4m3(torch.arange(256, dtype=torch.uint8, device="cpu"))


def fill(
    instruction_set: str,
    y: Tensor,
    x: Tensor | None,
    weight: CodebookWeight,
    bias: Tensor | None = None,
    block_scales: Tensor | None = None,
    group: int = 0,
    is_int8: bool = False,  # each index is its own centroid, as a signed byte
) -> int:
    """Write x·Wᵀ + bias to `y`, or with no `x`, W. Returns the threads that took part."""
    kernel = native.library(LIBRARY, instruction_set).codebook_cpu
    centroids, blocks = weight.centroids.float(), (0, 0)
    if block_scales is not None:
        blocks = block_scales.data_ptr(), _scale_values(group > 0).data_ptr()
    wide = y if y.dtype in native.FLOATS else torch.empty_like(y, dtype=torch.float32)
    floats = [native.readable(weight.norms), native.readable(x), native.readable(bias), wide]
    fields = [weight.indices.data_ptr(), centroids.data_ptr(), *blocks]
    for part in floats:
        fields += (0, 0) if part is None else (part.data_ptr(), part.element_size())
    sizes = 1 if x is None else x.shape[0], weight.n, weight.k, weight.bits, group, is_int8
    if not (threads := kernel(PROBLEM.pack(*fields, *sizes, torch.get_num_threads()))):
        raise MemoryError("the CPU kernel could not allocate its buffers")
    if wide is not y:
        y.copy_(wide)
    return threads


def linear(instruction_set: str, x: Tensor, weight: CodebookWeight, bias: Tensor | None) -> Tensor:
    fill(instruction_set, y := x.new_empty(x.shape[0], weight.n), x, weight, bias)
    return y


def linear_int8(
    instruction_set: str, a: Matrix, weight: CodebookWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The integers are summed in fp32, which is exact up to 2²⁴."""
    assert weight.step is not None
    unscaled = weight._replace(norms=a.scales.new_ones(weight.n))
    fill(instruction_set, y := a.scales.new_empty(a.rows, weight.n), a.codes, unscaled)
    y.mul_(a.scales[:, None] * (weight.norms.float() * weight.step))
    return (y if bias is None else y.add_(bias)).to(dtype)


def decode(instruction_set: str, weight: CodebookWeight, dtype: torch.dtype) -> Tensor:
    fill(
        instruction_set, y := weight.norms.new_empty(weight.n, weight.k, dtype=dtype), None, weight
    )
    return y


def amx(
    plan: PlanBuilder, y: Tensor, x: Tensor, weight: CodebookWeight, bias: Tensor | None
) -> None:
    """torch's bf16 product has matrix units there. The decoded weight lives for this call only."""
    has_units = x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    require(has_units, "needs bf16 inputs, and a CPU with Intel's matrix extensions")
    native.plan_call(
        LIBRARY,
        "avx512",
        decode,
        plan,
        values := plan.empty((weight.n, weight.k), x.dtype),
        weight,
        x.dtype,
    )
    plan.call(functional.linear, x, values, plan.cast(bias, x.dtype), into=y)
