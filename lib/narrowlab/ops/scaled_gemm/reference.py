"""The specifications of `scaled_gemm`, and of the ops around it."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowlab.numerics import hadamard, integers
from narrowlab.ops.matrix import Matrix

# 1024 products of int8 values sum to at most 2²⁴, which fp32 holds exactly.
EXACT_RUN = 1024


def scaled_gemm(a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """a·bᵀ + bias for a (M, K) and b (N, K), scaled after the sums and rounded once to `dtype`.

    Integer operands are summed exactly.
    """
    if a.is_integer:
        sums = a.codes.new_zeros((a.rows, b.rows), dtype=torch.int32)
        for a_run, b_run in zip(*[one.values().split(EXACT_RUN, 1) for one in (a, b)], strict=True):
            sums += (a_run.float() @ b_run.float().T).int()
    else:
        sums = a.values().float() @ b.values().float().T
    y = sums.float().mul_(a.scales[:, None] * b.scales)
    return (y if bias is None else y.add_(bias)).to(dtype)


def dequantize(b: Matrix, dtype: torch.dtype) -> Tensor:
    """Rounded once to `dtype`."""
    return (b.values().float() * b.scales[:, None]).to(dtype)


def float_gradient(gradient: Tensor, b: Matrix, rotation: int) -> Tensor:
    """(gradient·b)·H for an (M, N) gradient, with `b` decoded to its dtype."""
    return rotated_product(gradient, dequantize(b, gradient.dtype), rotation)


def rotated_product(x: Tensor, weight: Tensor, rotation: int) -> Tensor:
    return hadamard.rotate(x @ weight, rotation)


def int8_gradient(
    gradient: Tensor, b: Matrix, rotation: int, multiply: Callable[..., Tensor] = scaled_gemm
) -> Tensor:
    """The sum runs over the rows of `b`, so their scales go into the gradient before it is
    quantized. A row of zeros is left out: it has the scale 1, which would drown the rest.
    """
    gains = b.scales * (b.codes != 0).any(1)
    a = Matrix(
        "int8", b.rows, *integers.quantize_rows(gradient.float() * gains, integers.INT8_LIMIT)
    )
    transposed = Matrix("int8", b.rows, b.codes.T.contiguous(), gains.new_ones(b.k))
    return hadamard.rotate(multiply(a, transposed, None, gradient.dtype), rotation)
