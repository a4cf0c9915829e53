"""Planning `csrc/int8_gemm.cu`, with the tile that suits the shape."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import unpacked
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import Kernel, TensorMap, box_rows, cuda_kernel, type_name
from narrowlab.runtime.target import Target

SHARED_BYTES = 227 << 10
BAND_BYTES = 12 << 20  # of a, which should stay in L2 while b goes by
STEP, BOX_ROWS, BOX_BYTES = 128, 16, 2048


class Tile(NamedTuple):
    m: int
    n: int
    cluster_m: int = 1
    cluster_n: int = 1

    def shared_bytes(self, stages: int) -> int:
        return stages * ((self.m + self.n) * STEP + 16) + self.m // BOX_ROWS * 2 * BOX_BYTES

    def blocks(self, m: int, n: int) -> int:
        clusters = ceil_div(m, self.m * self.cluster_m) * ceil_div(n, self.n * self.cluster_n)
        return clusters * self.cluster_m * self.cluster_n


TILES = (
    Tile(64, 64),
    Tile(128, 64),
    Tile(64, 128),
    Tile(128, 128, cluster_m=2),
    Tile(128, 192, cluster_m=2),
    Tile(128, 192, cluster_n=2),
    Tile(128, 256, cluster_m=2),
    Tile(128, 256, cluster_n=2),
)


@cache
def choose_tile(m: int, n: int, rotation: int, sms: int) -> Tile:
    """The least time by a model fitted on an H100: waves of tiles, in cycles for each step of K."""

    def cycles(tile: Tile) -> float:
        fetched = (tile.m / tile.cluster_n + tile.n / tile.cluster_m) * STEP
        # Arithmetic or L2 sets the pace, and each byte also costs power, and so clock speed.
        step = max(tile.m * tile.n / 32, fetched / 48) + fetched / 200
        return ceil_div(tile.blocks(m, n), sms) * step

    return min((tile for tile in TILES if tile.n % rotation == 0), key=cycles)


def scaled_gemm(
    plan: PlanBuilder,
    y: Tensor,
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    rotation: int = 1,
    tile: Tile | None = None,
) -> None:
    """Beyond the op, this can do without the scales of `b`, and rotate the rows of its result."""
    require(a.is_integer and b.is_integer, "needs int8 operands")
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(a.k % 16 == 0 and dtype != torch.float64, "needs K divisible by 16, and no float64")
    (m, n), sms, b = y.shape, plan.target.multiprocessors, unpacked(plan, b)
    tile = tile or choose_tile(m + -m % 64, n, rotation, sms)
    is_boxed = dtype.itemsize == 2 and n % 8 == 0
    kernel = _kernel(
        plan.target, tile, is_boxed, rotation, dtype, None if bias is None else bias.dtype
    )
    maps = (
        TensorMap(a.codes, box_rows(tile.m, m, tile.cluster_n)),
        TensorMap(b.codes, tile.n // tile.cluster_m),
    )
    band = ceil_div(min(max(BAND_BYTES // a.k, 1024), 2048), tile.m * tile.cluster_m)
    values = *maps, TensorMap(y, BOX_ROWS) if is_boxed else None, a.scales, b.scales, bias, y
    plan.launch(kernel, (min(tile.blocks(m, n), sms - sms % 2), 1), *values, m, n, a.k, band)


@cache
def _kernel(
    target: Target, tile: Tile, is_boxed: bool, rotation: int, *dtypes: torch.dtype | None
) -> Kernel:
    stages = next(count for count in range(8, 0, -1) if tile.shared_bytes(count) <= SHARED_BYTES)
    defines: dict[str, int | str] = dict(
        zip(("TILE_M", "TILE_N", "CLUSTER_M", "CLUSTER_N"), tile, strict=True)
    )
    defines |= {"STAGES": stages, "BOXED": is_boxed, "ROTATION": rotation}
    defines |= dict(zip(("OUT_TYPE", "BIAS_TYPE"), map(type_name, dtypes), strict=True))
    defines["BF16"] = dtypes[0] != torch.float16
    layout = "TTTPPPPiiii", 2 * tile.m + 128
    return cuda_kernel(target, "int8_gemm", *layout, defines, tile.shared_bytes(stages))
