"""How `csrc/weight_only_tiled.cu` divides a product among blocks and warps."""

from functools import cache
from typing import NamedTuple

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.decoding.product import Decoder
from narrowlab.ops.dispatch import require
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

# Fitted on an H200, in 16-bit products: decoding a weight, fetching a byte, and starting a tile.
DECODING, FETCHING, STARTING = 80, 50, 10**7
TRADING = 384  # a cluster adds up its sums in the time of this many columns


class Tiling(NamedTuple):
    tokens: int
    team_warps: int
    teams: int = 1  # of warps, which split K within a block
    split: int = 1  # blocks of a cluster, which split K
    share: int = 1  # blocks of a cluster, which have the same tokens
    repeats: int = 1  # each warp has this many times 16 rows
    chunk: int = 128  # the columns that a warp copies at once
    ring: int = 4  # the chunks that it has room for
    slices: int = 4  # of 32 bytes of x, that it multiplies by at once

    @property
    def rows(self) -> int:
        return 16 * self.repeats * self.team_warps

    def tiles(self, m: int, rows: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(rows, self.rows * self.share) * self.share

    def by_ring(self) -> list["Tiling"]:
        """With each depth of ring, the deepest first."""
        return [self._replace(ring=ring) for ring in (4, 3, 2)]


class Memory(NamedTuple):
    stage_columns: int  # of x
    stages: int
    shared_bytes: int


def memory(target: Target, decoder: Decoder, tiling: Tiling) -> Memory | None:
    """`Shared` in tiled.cuh, if it fits."""
    column_bytes = tiling.tokens * decoder.operand_bytes
    span = 64 if decoder.name == "nvfp4" else decoder.group or tiling.chunk
    row_bytes = 16 * (tiling.chunk * decoder.bits // 128 | 1) + 4 * tiling.chunk // span
    rings = tiling.teams * tiling.rows * tiling.ring * row_bytes
    fixed = ceil_div(decoder.table_bytes, 1024) * 1024 + 512  # with the barriers
    columns, stages = tiling.chunk, tiling.ring
    if target.capability == HOPPER:
        batch = 32 * tiling.slices // decoder.operand_bytes
        columns = min(max((16 << 10) // column_bytes, batch), columns)
        columns = 1 << columns.bit_length() - 1
        room = target.shared_bytes - fixed - rings
        stages = min(room // (tiling.teams * columns * column_bytes), 8)
    is_split = tiling.teams * tiling.split > 1
    traded = 4 * tiling.teams * tiling.rows * tiling.tokens if is_split else 0
    needed = fixed + max(rings + tiling.teams * stages * columns * column_bytes, traded)
    fits = stages >= 1 + tiling.slices // 4 and needed <= target.shared_bytes
    return Memory(columns, stages, needed) if fits else None


def choose(target: Target, decoder: Decoder, m: int, rows: int) -> Tiling:
    """Lengths are rounded up, since each tiling is a kernel that stalls a call to be compiled."""
    length = next_power_of_two(max(m, 16)) if m <= 256 else m + -m % 256
    return _fastest(target, decoder, length, rows)


def group_tokens(target: Target, mean: float) -> int:
    """The tokens of a tile, for experts that have `mean` each, give or take its square root."""
    sizes = (16, 32, 64, 96, 160, 256) if target.capability == HOPPER else (16, 32, 64)
    return min(sizes, key=lambda size: -(-(mean + 2 * mean**0.5) // size) * (DECODING + size))


@cache
def for_groups(target: Target, decoder: Decoder, tokens: int) -> Tiling:
    """Experts have tiles enough to fill a card, so K is never split."""
    if target.capability != HOPPER:
        shape = Tiling(tokens, 8, repeats=2 if tokens == 64 else 1)
    else:
        warps = 16 if tokens <= 64 and decoder.bits == 4 else 8
        shape = Tiling(tokens, warps, share=2 if tokens > 128 else 1)
    return next((one for one in shape.by_ring() if memory(target, decoder, one)), shape)


@cache
def _fastest(target: Target, decoder: Decoder, m: int, rows: int) -> Tiling:
    def cost(one: Tiling) -> float:
        waves = ceil_div(one.tiles(m, rows) * one.split, target.multiprocessors)
        working = (DECODING + one.tokens * decoder.operand_bytes / 2) * one.rows
        fetching = FETCHING * (one.tokens * decoder.operand_bytes + one.rows * decoder.bits / 8)
        columns = decoder.k / one.split + TRADING * (one.split - 1)
        return waves * (max(working, fetching) * columns + STARTING)

    fitting = _fitting(target, decoder, min(m, 256))
    require(fitting, "has too little shared memory")
    return min(fitting, key=cost)


@cache
def _fitting(target: Target, decoder: Decoder, m: int) -> list[Tiling]:
    """The shapes of tile that may suit `m` tokens, each with the deepest ring that fits."""
    if target.capability != HOPPER:
        blocks = (2, 4, 1), (4, 2, 1), (8, 1, 1), (8, 1, 2)
        shapes = [Tiling(min(m, 64), warps, teams, repeats=n) for warps, teams, n in blocks]
        shapes.append(Tiling(min(m, 32), 8))  # beside the largest tables, no other fits
    elif m <= 64:  # sixteen warps hide latency, and pay where K is long enough for their sums
        shapes = [Tiling(m, 8, 2), Tiling(m, 4, 4 if decoder.k > 8192 else 2, split=2)]
    else:  # with more tokens they would run out of registers
        shapes = [Tiling(256, 8, share=2), Tiling(128, 8), Tiling(128, 4, 2)]
        shapes += [Tiling(128, 8, split=2), Tiling(256, 8, split=2), Tiling(128, 4, 2, split=2)]
        if decoder.is_integer:
            shapes.append(Tiling(256, 4, 2, split=2))
        elif decoder.bits <= 4:  # a fifth of 512, where quarters would not fill the card
            shapes.append(Tiling(104, 8))
    found = []
    for shape in shapes:
        deep = shape.by_ring()
        if target.capability == HOPPER and m <= 32:
            deep = [one._replace(chunk=256) for one in deep[1:]] + deep
        # Longer batches wait half as often, which gains 3% to 6% on these shapes.
        if 64 < shape.tokens <= 128 and shape.teams <= shape.split and not decoder.is_integer:
            deep = [one._replace(slices=8) for one in deep[:2]] + deep
        found += [one for one in deep if memory(target, decoder, one)][:1]
    return found
