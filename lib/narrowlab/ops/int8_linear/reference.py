"""The specification of `int8_linear`."""

from collections.abc import Callable

from torch import Tensor

from narrowlab.ops.packed_gemm.reference import packed_gemm
from narrowlab.ops.tokens.reference import Grid, Tokens, quantize_tokens


def int8_linear(
    x: Tensor,
    grid: Grid,
    rotation: int,
    codes: Tensor,
    ratios: Tensor | None,
    bits: int,
    scales: Tensor,
    bias: Tensor | None,
    quantize: Callable[..., Tokens] = quantize_tokens,
    multiply: Callable[..., Tensor] = packed_gemm,
) -> Tensor:
    a, a_scales, _ = quantize(x, grid, rotation)
    return multiply(a, a_scales, codes, ratios, bits, scales, bias, x.dtype)
