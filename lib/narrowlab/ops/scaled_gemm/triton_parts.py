"""What the two Triton GEMMs share."""

import triton
import triton.language as tl


@triton.jit
def locate(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """A tile's first row and column. Tiles sweep bands of 16 rows, whose operands stay in L2."""
    band_tiles = 16 * tl.cdiv(N, BLOCK_N)
    band_top = tile // band_tiles * 16
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - band_top, 16)
    within = tile % band_tiles
    return (band_top + within % band_height) * BLOCK_M, within // band_height * BLOCK_N


@triton.jit
def finish(
    sums: tl.tensor,
    a_scales: tl.tensor,
    b_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    columns: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    """Scales and bias stay in fp32, so that the store rounds once."""
    b_scales = tl.load(b_scales_ptr + columns, mask=columns < N)
    y = sums.to(tl.float32) * (a_scales[:, None] * b_scales)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, mask=columns < N).to(tl.float32)
    return y
