"""Each format as a search sees it: a basis, the scales to try, the nearest code, and packing.

A weight is `units` × `scales` × codes: a unit for each row, fixed beforehand, and a scale for each
`group` of its columns, chosen as the search reaches them. Blocks of a weight are (group, N) here.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from narrowlab.formats import codecs
from narrowlab.formats.base import Format, Tensors
from narrowlab.formats.codebook import Codebook
from narrowlab.formats.scaled import Scaled
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.numerics import hadamard, int4, integers, minifloat, nvfp4, sylvester
from narrowlab.numerics.scales import row_scales
from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops import codebook


class Grid(ABC):
    group = 0  # with none, every scale is 1
    block = 1  # of the Hadamard rotation

    def rotate(self, rows: Tensor) -> Tensor:
        return hadamard.rotate(rows.contiguous(), self.block)

    @abstractmethod
    def units(self, weight: Tensor, joined: bool) -> Tensor:
        """(N,), or (1,) for all the rows of a rotated weight. `joined` is as in `encode`."""

    def candidates(self, block: Tensor) -> Tensor:
        """(C, N) positive scales that the format can store."""
        return block.new_ones(1, block.shape[1])

    @abstractmethod
    def round_(self, x: Tensor) -> Tensor:
        """Overwrite `x` with its nearest codes."""

    def miss(self, x: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        """`x` less what `codes` decode to."""
        return torch.addcmul(x, codes, scales, value=-1, out=out)

    @abstractmethod
    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        """The format's tensors, from (N, K) `codes` and (N, groups) `scales`."""


class IntegerRows(Grid):
    def __init__(self, packing: codecs.PackedRows | None = None) -> None:
        self.packing, self.limit = packing, packing.limit if packing else integers.INT8_LIMIT

    def units(self, weight: Tensor, joined: bool) -> Tensor:
        if self.limit == integers.INT8_LIMIT:
            return row_scales(weight, self.limit)
        return integers.quantize_searched(weight, self.limit)[1]

    def round_(self, x: Tensor) -> Tensor:
        return x.round_().clamp_(-self.limit, self.limit)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        codes = codes.to(torch.int8)
        return {"codes": self.packing.pack(codes) if self.packing else codes, "scales": units}


class FoldedGroups(IntegerRows):
    """Its scales are the ratios that stretch a group onto int8, which rounds once more."""

    def __init__(self, packing: codecs.PackedGroups, k: int) -> None:
        super().__init__(packing)
        self.group = packing.group(k)

    def units(self, weight: Tensor, joined: bool) -> Tensor:
        return row_scales(weight, integers.INT8_LIMIT)

    def candidates(self, block: Tensor) -> Tensor:
        least = {1: 0.3, 3: 0.55, 7: 0.7}.get(self.limit, 0.85)  # few levels gain by clipping
        fractions = torch.linspace(
            least, (least + 2) / 3, 6, dtype=block.dtype, device=block.device
        )
        ratios = fractions[:, None] * block.abs().amax(0) / self.limit
        return ratios.clamp_(1, integers.INT8_LIMIT / self.limit)

    def miss(self, x: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        return torch.sub(x, (codes * scales).round_(), out=out)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        return super().store(codes, scales, units) | {"ratios": scales}


class Int4Groups(Grid):
    def __init__(self, group: int) -> None:
        self.group = group

    def units(self, weight: Tensor, joined: bool) -> Tensor:
        return weight.new_ones(1)

    def candidates(self, block: Tensor) -> Tensor:
        fractions = torch.linspace(0.8, 1.02, 8, dtype=block.dtype, device=block.device)
        return int4.storable(fractions[:, None] * int4.unclipped(block.T).T)

    def round_(self, x: Tensor) -> Tensor:
        return x.round_().clamp_(int4.LOWEST, int4.HIGHEST)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        return {"codes": int4.pack(codes), "scales": scales.half()}


class E4m3Rows(Grid):
    def units(self, weight: Tensor, joined: bool) -> Tensor:
        return row_scales(weight, minifloat.E4M3_MAX)

    def round_(self, x: Tensor) -> Tensor:
        return _round_minifloat(x, minifloat.E4M3_MAX, 3, 2**-6)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        return {"codes": minifloat.encode_e4m3(codes), "scales": units}


class Nvfp4(Grid):
    group = nvfp4.BLOCK

    def units(self, weight: Tensor, joined: bool) -> Tensor:
        return row_scales(weight.reshape(1, -1), nvfp4.LIMIT)

    def candidates(self, block: Tensor) -> Tensor:
        codes = nvfp4.wide_scales(block.abs().amax(0)[:, None] / minifloat.E2M1_MAX)
        return minifloat.decode_e4m3(codes.T.contiguous().clamp_(min=1))

    def round_(self, x: Tensor) -> Tensor:
        return _round_minifloat(x, minifloat.E2M1_MAX, 1, 1)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        packed, blocks = nvfp4.pack(minifloat.encode_e2m1(codes)), minifloat.encode_e4m3(scales)
        return {"codes": packed, "block_scales": blocks, "scale": units}


class SwizzledNvfp4(Nvfp4):
    def units(self, weight: Tensor, joined: bool) -> Tensor:
        least = super().units(weight, joined)
        return nvfp4.power_of_two_above(least) if joined else least

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        plain = super().store(codes, scales, units)
        blocks = swizzle(plain["block_scales"])
        return {"codes": plain["codes"], "scales": units, "block_scales": blocks}


class Centroids(Grid):
    def __init__(self, format: Codebook, k: int, device: torch.device) -> None:
        self.bits, self.shared = format.bits, format.shared_tensors(k, device)
        self.values = format.values(self.shared)
        self.boundaries = (self.values[1:] + self.values[:-1]) / 2

    def rotate(self, rows: Tensor) -> Tensor:
        return sylvester.rotate(rows, self.shared["permutation"], self.shared["signs"])

    def units(self, weight: Tensor, joined: bool) -> Tensor:
        return weight.norm(dim=1).bfloat16().float()

    def round_(self, x: Tensor) -> Tensor:
        return torch.take(self.values, torch.bucketize(x, self.boundaries), out=x)

    def store(self, codes: Tensor, scales: Tensor, units: Tensor) -> Tensors:
        indices = codebook.pack(torch.bucketize(codes, self.boundaries, out_int32=True), self.bits)
        shared = {key: tensor.clone() for key, tensor in self.shared.items()}
        return {"packed_weight_indices": indices, "row_norms": units.bfloat16()} | shared


def has_grid(format: Format) -> bool:
    if isinstance(format, Scaled):
        return not isinstance(format.codec, codecs.E5m2Rows)
    return isinstance(format, WeightOnly | Codebook)


def grid_of(format: Format, k: int, device: torch.device) -> Grid:
    """For weights of `k` columns, padding included."""
    if isinstance(format, Codebook):
        return Centroids(format, k, device)
    if isinstance(format, WeightOnly):
        if format.group:
            return Int4Groups(format.group)
        return IntegerRows() if format.bits == 8 else SwizzledNvfp4()
    assert isinstance(format, Scaled)
    grid: Grid
    match format.codec:
        case codecs.PackedGroups() as codec:
            grid = FoldedGroups(codec, k)
        case codecs.PackedRows() as codec:
            grid = IntegerRows(codec)
        case codec:
            kinds = {"int8": IntegerRows, "e4m3": E4m3Rows, "nvfp4": Nvfp4}
            grid = kinds[codec.encoding]()
    grid.block = format.block_size(k)
    return grid


def _round_minifloat(x: Tensor, largest: float, fraction_bits: int, least_normal: float) -> Tensor:
    """Adding a number whose last bit is worth one step rounds away all that is smaller."""
    binade = (x.clamp_(-largest, largest).view(torch.int32) & 0x7F800000).view(torch.float32)
    factor = 1.5 * 2 ** (23 - fraction_bits)
    return x.add_(binade.clamp_(min=least_normal), alpha=factor).sub_(binade, alpha=factor)
