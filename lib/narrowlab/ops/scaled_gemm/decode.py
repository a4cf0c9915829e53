"""From a stored matrix to one that the tensor cores read, or to its real values."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops import native
from narrowlab.ops.decoding.product import Decoder, follows_tokens
from narrowlab.ops.dispatch import Impl, Op, in_triton, require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import cpu, packed, reference
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import ADA
from narrowlab.runtime.kernel import Kernel, cuda_kernel
from narrowlab.runtime.target import Target

PIECE, THREADS, DEPTH = 16, 256, 4
SLOW_INT8 = (10, 3)  # Blackwell Ultra has given up nearly all of its int8 arithmetic
TRITON = f"{__package__}.triton_decode"


def unpacked(plan: PlanBuilder, b: Matrix) -> Matrix:
    """With any packed integers as int8."""
    if b.encoding not in ("packed", "ternary"):
        return b
    return Matrix("int8", b.k, unpack.plan(plan, b), b.scales)


def operands(plan: PlanBuilder, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """As Triton multiplies them. Where it lacks their arithmetic, bf16 gives the same products."""
    b, target = unpacked(plan, b), plan.target
    if a.encoding == "e4m3":
        is_native = target.instructions >= ADA
    else:
        is_native = target.capability != SLOW_INT8 if a.is_integer else a.encoding == "bf16"
    if is_native:
        return a, b
    a, b = (Matrix("bf16", one.k, widen.plan(plan, one), one.scales) for one in (a, b))
    return a, b


@cache
def _kernel(target: Target, decoder: Decoder) -> Kernel:
    multiple = 32 if decoder.bits % 2 else 16
    require(decoder.k % multiple == 0, "needs K divisible by 16, and by 32 for odd widths")
    defines = decoder.defines() | {"BF16": 1, "THREADS": THREADS, "DEPTH": DEPTH}
    return cuda_kernel(target, "int8_unpack", "PPPII", THREADS, defines)


def _plan_unpack(plan: PlanBuilder, codes: Tensor, b: Matrix) -> None:
    stored = plan.cast(b.codes, torch.uint8), plan.cast(b.ratios, torch.float32)  # any copies first
    pieces, kernel = codes.numel() // PIECE, _kernel(plan.target, packed.decoder(b))
    grid = ceil_div(pieces, THREADS * DEPTH), 1
    plan.launch(kernel, grid, *stored, codes, pieces, follows_tokens(plan))


def _empty(plan: PlanBuilder, b: Matrix, dtype: torch.dtype) -> Tensor:
    return plan.empty((b.rows, b.k), dtype)


unpack = Op(
    "unpack",
    Matrix.values,
    lambda plan, b: _empty(plan, b, torch.int8),
    Impl("cuda", _plan_unpack),
    Impl("triton", in_triton(f"{TRITON}:unpack")),
    *native.impls("int8_cpu", cpu.unpack),
)
widen = Op(
    "widen",
    lambda b: b.values().bfloat16(),
    lambda plan, b: _empty(plan, b, torch.bfloat16),
    Impl("triton", in_triton(f"{TRITON}:widen"), emulated=True),
    arithmetic=True,
)
_scale_rows = in_triton(f"{TRITON}:dequantize")
dequantize = Op(
    "dequantize",
    reference.dequantize,
    _empty,
    Impl(
        "triton", lambda plan, values, b, dtype: _scale_rows(plan, values, unpacked(plan, b), dtype)
    ),
)
