"""Products with packed indices into a table of centroids, and the rotation of their input."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import native
from narrowlab.ops.codebook import cpu, cuda, reference, rotation
from narrowlab.ops.codebook.reference import CodebookWeight, pack
from narrowlab.ops.decoding import MANY, few, planner, streamed, tiled
from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.self_check import ROWS, first_rows
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

__all__ = [
    "CodebookWeight",
    "decode",
    "linear",
    "linear_int8",
    "pack",
    "quantize",
    "rotate",
    "unrotate",
]


def _are_not_few(target: Target, x: Tensor | Matrix, weight: CodebookWeight, *_: Any) -> bool:
    m = x.rows if isinstance(x, Matrix) else x.shape[0]
    return m > few(weight.n * weight.k, isinstance(x, Matrix) or weight.bits == 8)


def _are_many(target: Target, x: Tensor, weight: CodebookWeight, *_: Any) -> bool:
    """Up to 4 bits, a lookup serves two codes, and Hopper hides it behind its tensor cores."""
    if weight.bits > 4:
        return x.shape[0] > MANY // 2
    return x.shape[0] > MANY and target.capability != HOPPER


def _tokens(plan: PlanBuilder, x: Tensor, *_: Any) -> Matrix:
    return Matrix(
        "int8", x.shape[1], plan.empty(x.shape, torch.int8), plan.empty(x.shape[:1], torch.float32)
    )


def _sample(*arguments: Any) -> tuple[Any, ...]:
    return tuple(
        one._replace(
            n=min(one.n, ROWS),
            norms=one.norms[:ROWS],
            indices=one.indices[: ROWS // 8 * one.k * one.bits],
        )
        if isinstance(one, CodebookWeight)
        else first_rows(one)[0]
        for one in arguments
    )


def _first_tokens(x: Tensor, *basis: Tensor) -> tuple[Tensor, ...]:
    return x[:ROWS], *basis


decode = Op(
    "decode",
    reference.decode,
    lambda plan, weight, dtype: plan.empty((weight.n, weight.k), dtype),
    Impl("cuda", cuda.decode),
    *native.impls(cpu.LIBRARY, cpu.decode),
    sample=_sample,
)
linear = Op(
    "matmul",
    reference.linear,
    lambda plan, x, weight, _: plan.empty((x.shape[0], weight.n), x.dtype),
    Impl("mma", planner(streamed, cuda.product), _are_not_few),
    Impl("tiled", planner(tiled, cuda.product), _are_many),
    Impl("wgmma", planner(tiled, cuda.product), lambda *_: True),  # its released name
    Impl("simt", cuda.simt, lambda _, x, *rest: x.shape[0] > 8),
    Impl("decoded", cuda.decoded),
    Impl("amx", cpu.amx, lambda _, x, *rest: x.shape[0] <= 64, device="cpu"),
    *native.impls(cpu.LIBRARY, cpu.linear),
    sample=_sample,
)
linear_int8 = Op(
    "matmul",
    reference.linear_int8,
    lambda plan, a, weight, _, dtype: plan.empty((a.rows, weight.n), dtype),
    Impl("mma_int8", planner(streamed, cuda.product_int8), _are_not_few),
    Impl("tiled_int8", planner(tiled, cuda.product_int8), lambda _, a, *rest: a.rows > MANY),
    Impl("decoded_int8", cuda.decoded_int8),
    *native.impls(cpu.LIBRARY, cpu.linear_int8, emulated=True),
    sample=_sample,
    arithmetic=True,
)
rotate = Op(
    "rotate",
    reference.rotate,
    lambda plan, x, *_: plan.empty(x.shape, x.dtype),
    Impl("cuda", rotation.rotate),
    sample=_first_tokens,
)
quantize = Op(
    "quantize", reference.quantize, _tokens, Impl("cuda", rotation.rotate), sample=_first_tokens
)


def unrotate(z: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    """Sylvester's matrix is its own inverse, so `rotate` does all but the signs and the order."""
    columns = torch.arange(z.shape[1], dtype=torch.int32, device=z.device)
    rotated = rotate(z, columns, torch.ones_like(signs)).mul_(signs.to(z.dtype))
    return rotated.index_select(1, permutation.argsort())
