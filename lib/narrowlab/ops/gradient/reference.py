"""The specifications of the gradient ops, for an (M, N) gradient and (N, K) codes."""

from collections.abc import Callable

from torch import Tensor

from narrowlab.numerics import hadamard, integers
from narrowlab.ops.decode.reference import scale_rows
from narrowlab.ops.gemm.reference import scaled_gemm

Step = Callable[..., Tensor]


def float_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, rotation: int, decode: Step = scale_rows
) -> Tensor:
    """(gradient·Ŵ′)·H, with Ŵ′ decoded to the gradient's dtype."""
    return hadamard.rotate(gradient @ decode(codes, scales, gradient.dtype), rotation)


def int8_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, rotation: int, multiply: Step = scaled_gemm
) -> Tensor:
    """The sum runs over the weight's rows, so their scales go into the gradient before it is
    quantized, with one scale a token.
    """
    gains = scales * (codes != 0).any(
        1
    )  # a row of zeros has the scale 1, which would drown the rest
    tokens = integers.quantize_rows(gradient.float() * gains, integers.INT8_LIMIT)
    ones = scales.new_ones(codes.shape[1])
    product = multiply(*tokens, codes.T.contiguous(), ones, None, gradient.dtype)
    return hadamard.rotate(product, rotation)
