"""Planning `csrc/producers.cu`, which is compiled for each width and combination of parts."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.spec import (
    MOST_ROW_BYTES,
    ActivationType,
    Operands,
    Spec,
    produced_shape,
)
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import Kernel, cuda_kernel, type_name
from narrowlab.runtime.target import Target

FIELDS = 14 * "P" + "QQQQQQIffPQ"  # `Arguments` in producers_input.cuh
VECTORS = ("x", "up", "gains", "weight", "scale", "scale_table", "shift", "shift_table")


def require_rows(d: int, dtype: torch.dtype, rotation: int) -> None:
    """What rows.cuh and rotation.cuh need."""
    require(dtype.itemsize == 2, "needs bf16 or fp16 values")
    require(rotation != 4, "needs the rotation to be a multiple of 16")
    require(2 * d <= MOST_ROW_BYTES, f"needs rows of at most {MOST_ROW_BYTES // 2} values")


def quantize_tokens(
    plan: PlanBuilder, out: Matrix, x: Tensor, type: ActivationType, rotation: int
) -> None:
    """A GEMM of ours comes next."""
    (rows, d), dtype = x.shape, x.dtype
    spec, early = ("plain", type, rotation, False, dtype), _is_early(plan.target, rows, d, 1)
    kernel = _kernel(plan.target, d, *spec, early, True, 0, "BY_ALL", "BY_ALL", dtype, *7 * [None])
    pointers = x, *10 * [None], out.codes, out.scales, out.block_scales
    plan.launch(kernel, (rows, 1), *pointers, d, 0, 0, rows, 0, rows, rows, 0, 0, None, 0)


def produce(
    plan: PlanBuilder,
    out: list[Tensor],
    x: Tensor,
    operands: Operands,
    spec: Spec,
    leads: bool = False,
) -> None:
    rows, d = produced_shape(x, operands.passed)
    x, lead = _readable(plan, x), d - x.shape[1]
    *given, passed = [one if one is None else _readable(plan, one) for one in operands]
    if passed is not None:
        is_alike = passed.dtype == x.dtype and lead % 8 == 0 == d % 8
        require(is_alike, "needs two sources of one type, with widths divisible by 8")
    up, gains, _, weight, scale, scale_table, _, shift, shift_table, _ = given
    (scales, scale_stride), (shifts, shift_stride) = _rows(scale), _rows(shift)
    sharing = [
        "BY_ALL" if n == 1 else "BY_NONE" if n == rows else "BY_SOME" for n in (scales, shifts)
    ]
    vectors = x, up, gains, weight, scale, scale_table, shift, shift_table
    dtypes = [one if one is None else one.dtype for one in vectors]
    kind = spec.source, spec.type, spec.rotation, spec.row_scale is not None, spec.dtype
    early = _is_early(plan.target, rows, d, max(scales, shifts))
    kernel = _kernel(plan.target, d, *kind, early, leads, lead, *sharing, *dtypes)
    grid = rows + -rows % 128 if spec.type == "nvfp4" else rows, 1
    sizes = _rows(x)[1], _rows(up)[1], scale_stride, rows // scales, shift_stride, rows // shifts
    pointers = x, *given, *[*out, None, None][:3]
    rest = rows, spec.eps, spec.row_scale or 0, passed, _rows(passed)[1]
    plan.launch(kernel, grid, *pointers, *sizes, *rest, strided=True)


def _is_early(target: Target, rows: int, d: int, term_rows: int) -> bool:
    """Where nothing else hides the latency of the parameters, they are loaded along with x."""
    return (rows <= 4 * target.multiprocessors or term_rows > target.multiprocessors) and d <= 8192


def _rows(matrix: Tensor | None) -> tuple[int, int]:
    """How many, and how far apart."""
    return (
        (1, 0) if matrix is None or matrix.shape[0] == 1 else (matrix.shape[0], matrix.stride()[0])
    )


def _readable(plan: PlanBuilder, tensor: Tensor) -> Tensor:
    """Itself, if the kernel can take its rows as they lie."""
    *between, within = tensor.stride()
    is_regular = within == 1 and (sum(between) % 8 == 0 or tensor.shape[-1] % 8 != 0)
    is_readable = tensor.numel() == 1 or (is_regular and plan.is_aligned(tensor))
    return tensor if is_readable else plan.dense(tensor)


@cache
def _kernel(
    target: Target,
    d: int,
    source: str,
    type: ActivationType | None,
    rotation: int,
    is_static: bool,
    dtype: torch.dtype,
    early: bool,
    leads: bool,
    passed: int,
    scale_sharing: str,
    shift_sharing: str,
    *dtypes: torch.dtype | None,
) -> Kernel:
    """Tuned on an H100 and an H200."""
    require_rows(d, dtype, rotation)
    vectors = 2 if early and rotation == 1 else 4
    registers = 128 if early else 56 if not any(dtypes[2:]) else 72 if rotation > 1 else 80
    warps = ceil_div(d, 256 * vectors)
    is_wide = warps >= 10 and not leads
    if is_wide and warps > 14 and not any(dtypes[2:]):
        registers = 40  # for one more block on each multiprocessor
    fitting = 512 // ceil_div(warps, 4) // 8 * 8  # each of four schedulers has 512 for a lane
    types = {
        f"{name.upper()}_TYPE": type_name(one) for name, one in zip(VECTORS, dtypes, strict=True)
    }
    defines = types | {
        "D": d,
        "BF16": dtype == torch.bfloat16,
        "SOURCE": source.upper(),
        "OUTPUT": f"TO_{type or 'float'}".upper(),
        "ROTATION": rotation,
        "STATIC": is_static,
        "SWIZZLED": type == "nvfp4" and not leads,
        "LEADS": leads,
        "PASSED": passed,
        "SCALE_SHARING": scale_sharing,
        "SHIFT_SHARING": shift_sharing,
    }
    tuning = {
        "VECTORS": vectors,
        "WARPS": warps,
        "REGISTERS": min(registers, fitting),
        "EARLY": early,
        "AHEAD": target.multiprocessors if is_wide else 0,
    }
    return cuda_kernel(target, "producers", FIELDS, 32 * warps, defines | tuning)
