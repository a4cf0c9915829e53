"""Planning `csrc/int8_gemm.cu`, with the tile that suits the shape."""

from collections.abc import Sequence
from functools import cache
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import unpacked
from narrowlab.ops.scaled_gemm.endings import NOTHING, Kind, Residual, Rotary, kernel_fields
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import Kernel, TensorMap, box_rows, cuda_kernel, type_name
from narrowlab.runtime.target import Target

SHARED_BYTES = 227 << 10
BAND_BYTES = 12 << 20  # of a, which should stay in L2 while b goes by
STEP, BOX_ROWS, BOX_BYTES = 128, 16, 2048
MOST_PRODUCTS, MOST_ADAPTERS = 6, 36  # which fit the 4 KB that a kernel's arguments may take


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

    def band(self, m: int, k: int) -> int:
        """In clusters. Each band reads all of b, so stretching them to spare one pays."""
        bands = ceil_div(m, min(max(BAND_BYTES // k, 1024), 2048) * 5 // 4)
        return ceil_div(m, bands * self.m * self.cluster_m)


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
# These even out the waves. Each is another kernel to build, so they are for sizes that recur.
FINER_TILES = tuple(Tile(128, n, *pair) for n in (208, 224, 240) for pair in ((2, 1), (1, 2)))


class Lowered(NamedTuple):
    """Adds strength·tokens·upᵀ to a product. `csrc/int8_adapters.cuh` has its needs."""

    tokens: Tensor  # of M rows
    start: int  # the first of its `rank` columns there
    up: Tensor  # (N, rank)
    strength: float


class Product(NamedTuple):
    y: Tensor
    a: Matrix
    b: Matrix
    bias: Tensor | None = None
    adapters: Sequence[Lowered] = ()
    ending: Residual | Rotary | None = None


@cache
def choose_tile(sizes: tuple[tuple[int, int], ...], multiple: int, sms: int, finely: bool) -> Tile:
    """The least time by a model fitted on an H100: waves of tiles, in cycles for each step of K."""

    def cycles(tile: Tile) -> float:
        fetched = (tile.m / tile.cluster_n + tile.n / tile.cluster_m) * STEP
        # Arithmetic or L2 sets the pace, and each byte also costs power, and so clock speed.
        step = max(tile.m * tile.n / 32, fetched / 48) + fetched / 200
        return ceil_div(sum(starmap(tile.blocks, sizes)), sms) * step

    tiles = TILES + FINER_TILES * finely
    return min((tile for tile in tiles if tile.n % multiple == 0), key=cycles)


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
    launch(plan, [Product(y, a, b, bias)], rotation, tile)


def launch(
    plan: PlanBuilder,
    products: list[Product],
    rotation: int = 1,
    tile: Tile | None = None,
    finely: bool = False,
    gated: bool = False,
) -> None:
    """All of `products` at once. They must share K, and the types of their results and biases.

    If they are `gated`, each two have one y, which is SwiGLU of theirs.
    """
    (y, a, _, bias, *_), sms, span = products[0], plan.target.multiprocessors, 1 + gated
    sizes, is_boxed = [], y.itemsize == 2
    for one in products:
        require(one.a.is_integer and one.b.is_integer, "needs int8 operands")
        m, n = one.y.shape
        sizes.append((m + -m % 64, span * n))
        is_boxed &= n % 8 == 0
    require(plan.target.capability == HOPPER, "needs a Hopper GPU")
    require(a.k % 16 == 0 and y.dtype != torch.float64, "needs K divisible by 16, and no float64")
    ending, ends = kernel_fields(plan, [one.ending for one in products], gated)
    require(is_boxed or ending == NOTHING, "finishes only 16-bit results, with N divisible by 8")
    tile = tile or choose_tile(tuple(sizes[::span]), rotation * ending.columns, sms, finely)
    types = y.dtype, None if bias is None else bias.dtype
    values: list[Any] = []
    adapters: list[Lowered] = []
    blocks = 0
    for y, a, b, bias, own, _ in products:
        (m, n), b = y.shape, unpacked(plan, b)
        values.append(TensorMap(a.codes, box_rows(tile.m, m, tile.cluster_n)))
        values.append(TensorMap(b.codes, tile.n // max(tile.cluster_m, span)))
        values += TensorMap(y, BOX_ROWS) if is_boxed else None, a.scales, b.scales, bias, y
        values += m, n, a.k, tile.band(m, a.k), len(adapters), len(adapters) + len(own), 0
        adapters += own
        blocks += tile.blocks(m, span * n)
    for tokens, start, up, strength in adapters:
        require(up.numel() < 2**30, "needs adapters of under 2³⁰ weights")
        values += tokens, up, tokens.shape[1], start, up.shape[1], strength
    room = MOST_ADAPTERS if adapters else 0  # always as much, so that one kernel serves any stack
    values += [None, None, 0, 0, 0, 0.0] * (room - len(adapters))
    kernel = _kernel(plan.target, tile, len(products), room, ending, is_boxed, rotation, *types)
    plan.launch(kernel, (min(blocks // span, sms - sms % 2), 1), *values, *ends)


@cache
def _kernel(
    target: Target,
    tile: Tile,
    products: int,
    adapters: int,
    ending: Kind,
    is_boxed: bool,
    rotation: int,
    *dtypes: torch.dtype | None,
) -> Kernel:
    stages = next(count for count in range(8, 0, -1) if tile.shared_bytes(count) <= SHARED_BYTES)
    defines: dict[str, int | str] = dict(
        zip(("TILE_M", "TILE_N", "CLUSTER_M", "CLUSTER_N"), tile, strict=True)
    )
    defines |= {"STAGES": stages, "BOXED": is_boxed, "ROTATION": rotation}
    defines |= {"PRODUCTS": products, "ADAPTERS": adapters}
    defines |= {"ENDING": ending.name, "HEAD": ending.head, "GAIN_TYPE": type_name(ending.gains)}
    defines |= dict(zip(("OUT_TYPE", "BIAS_TYPE"), map(type_name, dtypes), strict=True))
    defines["BF16"] = dtypes[0] != torch.float16
    fields = "TTTPPPPiiiiiiq" * products + "PPiiif" * adapters + ending.fields * products
    threads, shared_bytes = 2 * tile.m + 128, tile.shared_bytes(stages)
    return cuda_kernel(target, "int8_gemm", fields, threads, defines, shared_bytes)
