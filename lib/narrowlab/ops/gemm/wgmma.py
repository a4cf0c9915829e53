"""Launching `csrc/int8_gemm.cu`, with the tile that suits the shape."""

import struct
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.runtime.device import multiprocessors
from narrowlab.runtime.launch import TENSOR_MAP_BYTES, Kernel, address, tensor_map, type_name

# `Arguments`: three tensor maps, four pointers, four sizes, and padding to their alignment.
ARGUMENTS = struct.Struct(f"{TENSOR_MAP_BYTES}s" * 3 + "4P4i16x")
SHARED_BYTES = 227 << 10
BAND_BYTES = 12 << 20  # of a, which should stay in L2 while b goes by
STEP, BOX_ROWS, BOX_BYTES = 128, 16, 2048


class Tile(NamedTuple):
    m: int
    n: int
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def stages(self) -> int:
        return next(count for count in range(8, 0, -1) if self.shared_bytes(count) <= SHARED_BYTES)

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


def choose_tile(m: int, n: int, rotation: int, sms: int) -> Tile:
    """The least time by a model fitted on an H100: waves of tiles, in cycles for each step of K."""

    def cycles(tile: Tile) -> float:
        fetched = (tile.m / tile.cluster_n + tile.n / tile.cluster_m) * STEP
        # Arithmetic or L2 sets the pace, and each byte also costs power, and so clock speed.
        step = max(tile.m * tile.n / 32, fetched / 48) + fetched / 200
        return ceil_div(tile.blocks(m, n), sms) * step

    return min((tile for tile in TILES if tile.n % rotation == 0), key=cycles)


def defines(
    tile: Tile, dtype: torch.dtype, bias_dtype: torch.dtype | None, is_boxed: bool, rotation: int
) -> dict[str, int | str]:
    return epilogue_defines(dtype, bias_dtype) | {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "CLUSTER_M": tile.cluster_m,
        "CLUSTER_N": tile.cluster_n,
        "STAGES": tile.stages,
        "BOXED": int(is_boxed),
        "ROTATION": rotation,
    }


def epilogue_defines(dtype: torch.dtype, bias_dtype: torch.dtype | None) -> dict[str, int | str]:
    types = {"OUT_TYPE": type_name(dtype), "BIAS_TYPE": type_name(bias_dtype)}
    return {"BF16": int(dtype != torch.float16), **types}


@cache
def _kernel(device: torch.device, tile: Tile, *defines: tuple[str, int | str]) -> Kernel:
    threads, shared_bytes = 2 * tile.m + 128, tile.shared_bytes(tile.stages)
    return Kernel("int8_gemm", dict(defines), device, threads, True, shared_bytes)


class Launch:
    """All of a launch but the addresses."""

    def __init__(
        self,
        m: int,
        k: int,
        n: int,
        device: torch.device,
        dtype: torch.dtype,
        bias_dtype: torch.dtype | None,
        tile: Tile | None = None,
        rotation: int = 1,
    ) -> None:
        sms = multiprocessors(device)
        tile = tile or choose_tile(m, n, rotation, sms)
        is_boxed = dtype.itemsize == 2 and n % 8 == 0
        chosen = defines(tile, dtype, bias_dtype, is_boxed, rotation)
        self.kernel = _kernel(device, tile, *chosen.items())
        self.blocks = min(tile.blocks(m, n), sms - sms % 2)
        self.a = device.index, m, k, tile.m // tile.cluster_n
        self.b = device.index, n, k, tile.n // tile.cluster_m
        self.y = (device.index, m, 2 * n, BOX_ROWS) if is_boxed else None
        band_rows = min(max(BAND_BYTES // k, 1024), 2048)
        self.sizes = m, n, k, ceil_div(band_rows, tile.m * tile.cluster_m)

    def __call__(self, a: int, b: int, a_scales: int, b_scales: int, bias: int, y: int) -> None:
        maps = (
            tensor_map(a, *self.a),
            tensor_map(b, *self.b),
            tensor_map(y, *self.y) if self.y else b"",
        )
        arguments = ARGUMENTS.pack(*maps, a_scales, b_scales, bias, y, *self.sizes)
        self.kernel.launch(self.blocks, 1, arguments)


_launch = lru_cache(maxsize=1024)(Launch)


def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    rotation: int = 1,
    tile: Tile | None = None,
) -> Tensor:
    """Beyond the op, this can do without `b_scales`, and rotate the rows of its result."""
    (m, k), n, device = a.shape, b.shape[0], a.device
    y = torch.empty(m, n, dtype=dtype, device=device)
    launch = _launch(m, k, n, device, dtype, None if bias is None else bias.dtype, tile, rotation)
    launch(*map(address, (a, b, a_scales, b_scales, bias, y)))
    return y
