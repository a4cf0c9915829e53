"""The input gradient through a rotated weight that is not packed: in floats, or itself in int8.

The fused kernels need no pass of their own for the rotation.
"""

from typing import Any

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import produce
from narrowlab.ops.quantize.cuda import require_rows
from narrowlab.ops.quantize.spec import Operands, Spec
from narrowlab.ops.scaled_gemm import reference, scaled_gemm, wgmma
from narrowlab.ops.scaled_gemm.decode import dequantize
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel
from narrowlab.runtime.plan import replaced


def _unrotating(plan: PlanBuilder, y: Tensor, gradient: Tensor, b: Matrix, rotation: int) -> None:
    """gradient·(b·H): the weight has to be decoded anyway, and is rotated on the way."""
    require(b.encoding == "int8" and rotation > 1, "needs rotated int8 codes")
    require_rows(b.k, y.dtype, rotation)
    defines = {"D": b.k, "ROTATION": rotation, "BF16": y.dtype == torch.bfloat16}
    kernel = cuda_kernel(plan.target, "int8_unrotate", "PPP", 32 * ceil_div(b.k, 1024), defines)
    plan.launch(
        kernel, (b.rows, 1), b.codes, b.scales, weight := plan.empty((b.rows, b.k), y.dtype)
    )
    plan.call(torch.mm, gradient, weight, into=y)


def _float_steps(plan: PlanBuilder, y: Tensor, gradient: Tensor, b: Matrix, rotation: int) -> None:
    plan.call(
        reference.rotated_product, gradient, dequantize.plan(plan, b, y.dtype), rotation, into=y
    )


def _wgmma(plan: PlanBuilder, y: Tensor, gradient: Tensor, b: Matrix, rotation: int) -> None:
    """The GEMM rotates its sums before it stores them."""
    n, k = b.rows, b.k
    require(k % 16 == 0, "needs K divisible by 16")
    require_rows(n, y.dtype, rotation)
    transposed, gains = plan.empty((k, n), torch.int8), plan.empty((n,), torch.float32)
    kernel = cuda_kernel(plan.target, "int8_transpose", "PPPPII", 256, {"BF16": 1})
    grid = ceil_div(n, 128) * ceil_div(k, 128), 1
    plan.launch(kernel, grid, b.codes, b.scales, transposed, gains, n, k)
    spec = Spec("plain", 0.0, "int8", 1, None, y.dtype)
    a = Matrix("int8", n, *produce.plan(plan, gradient, Operands(gains=gains), spec))
    unscaled = Matrix("int8", n, transposed, None)  # type: ignore[arg-type]
    wgmma.scaled_gemm(plan, y, a, unscaled, None, y.dtype, rotation)


def _int8_steps(plan: PlanBuilder, y: Tensor, gradient: Tensor, b: Matrix, rotation: int) -> None:
    plan.call(reference.int8_gradient, gradient, b, rotation, scaled_gemm, into=y)


def _empty(plan: PlanBuilder, gradient: Tensor, b: Matrix, rotation: int) -> Tensor:
    return plan.empty((gradient.shape[0], b.k), gradient.dtype)


def _sample(gradient: Tensor, b: Matrix, rotation: int) -> tuple[Any, ...]:
    """And the weight's first columns."""
    k = min(b.k, 256)
    cut = replaced(
        b, Tensor, lambda one: one[:, : one.shape[1] * k // b.k] if one.ndim > 1 else one
    )
    return gradient[:ROWS], cut._replace(k=k), rotation


float_gradient = Op(
    "gradient",
    reference.float_gradient,
    _empty,
    Impl("cuda", _unrotating),
    Impl("steps", _float_steps),
    sample=_sample,
)
int8_gradient = Op(
    "gradient",
    reference.int8_gradient,
    _empty,
    Impl("wgmma", _wgmma),
    Impl("steps", _int8_steps),
    sample=_sample,
    arithmetic=True,
)
