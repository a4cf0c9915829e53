"""The ways to store a weight that has already been rotated. docs/formats.md has the layouts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from narrowlab.formats.base import Layout, Shape, Slot, Tensors
from narrowlab.numerics import integers, minifloat, nvfp4, packing, recovery
from narrowlab.numerics.scales import row_scales
from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.matrix import INTEGERS, Encoding, Matrix


class Codec(ABC):
    """Stores a weight as a GEMM operand, perhaps packed, times one fp32 scale a row."""

    encoding: ClassVar[Encoding]

    @property
    def is_integer(self) -> bool:
        return self.encoding in INTEGERS

    @abstractmethod
    def layout(self, shape: Shape) -> Layout: ...

    @abstractmethod
    def encode(self, weight: Tensor) -> Tensors:
        """The stored tensors for an fp32 weight, which is left unchanged."""

    def matrix(self, tensors: Tensors, k: int) -> Matrix:
        return Matrix(self.encoding, k, tensors["codes"], tensors["scales"])


class RowCodec(Codec):
    @abstractmethod
    def encode_rows(self, rows: Tensor) -> Tensors: ...

    def encode(self, weight: Tensor) -> Tensors:
        """Rows are independent, and a search holds several fp32 copies of those it is given."""
        pieces = [self.encode_rows(rows) for rows in weight.chunk(4)]
        return {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}


def _rows(n: int, code_bytes: int, dtype: torch.dtype = torch.uint8) -> Layout:
    return {"codes": Slot((n, code_bytes), dtype), "scales": Slot((n,), torch.float32)}


@dataclass(frozen=True)
class Int8Rows(RowCodec):
    encoding = "int8"

    def layout(self, shape: Shape) -> Layout:
        return _rows(*shape, torch.int8)

    def encode_rows(self, rows: Tensor) -> Tensors:
        codes, scales = integers.quantize_rows(rows, integers.INT8_LIMIT)
        return {"codes": codes, "scales": scales}


@dataclass(frozen=True)
class E4m3Rows(RowCodec):
    encoding: ClassVar[Encoding] = "e4m3"

    def layout(self, shape: Shape) -> Layout:
        return _rows(*shape)

    def encode_rows(self, rows: Tensor) -> Tensors:
        scales = row_scales(rows, minifloat.E4M3_MAX)
        return {"codes": minifloat.encode_e4m3(rows / scales[:, None]), "scales": scales}


@dataclass(frozen=True)
class E5m2Rows(E4m3Rows):
    """Only met in ComfyUI's files."""

    encoding = "e5m2"

    def encode_rows(self, rows: Tensor) -> Tensors:
        scales = row_scales(rows, torch.finfo(torch.float8_e5m2).max)
        codes = (rows / scales[:, None]).cpu().to(torch.float8_e5m2).view(torch.uint8)
        return {"codes": codes.to(rows.device), "scales": scales}


@dataclass(frozen=True)
class PackedRows(RowCodec):
    """`bits`-wide integers with one scale a row, which is searched below eight bits."""

    bits: int
    encoding: ClassVar[Encoding] = "packed"

    @property
    def limit(self) -> int:
        return int(2 ** (self.bits - 1) - 1)

    def layout(self, shape: Shape) -> Layout:
        return _rows(shape[0], shape[1] * self.bits // 8)

    def pack(self, codes: Tensor) -> Tensor:
        return packing.pack_bits(codes.view(torch.uint8) + self.limit, self.bits)

    def encode_rows(self, rows: Tensor) -> Tensors:
        quantize = integers.quantize_rows if self.bits == 8 else integers.quantize_searched
        codes, scales = quantize(rows, self.limit)
        return {"codes": self.pack(codes), "scales": scales}

    def matrix(self, tensors: Tensors, k: int) -> Matrix:
        codes, scales, ratios = tensors["codes"], tensors["scales"], tensors.get("ratios")
        return Matrix(self.encoding, k, codes, scales, None, ratios, self.bits)


@dataclass(frozen=True)
class PackedGroups(PackedRows):
    """A searched scale for each group, held as the ratio that folds its codes onto int8."""

    @staticmethod
    def group(k: int) -> int:
        return next((size for size in (128, 64, 32) if k % size == 0), 16)

    def layout(self, shape: Shape) -> Layout:
        n, k = shape
        return super().layout(shape) | {"ratios": Slot((n, k // self.group(k)), torch.float32)}

    def encode_rows(self, rows: Tensor) -> Tensors:
        groups = rows.unflatten(1, (-1, self.group(rows.shape[1])))
        codes, group_scales = integers.quantize_searched(groups, self.limit)
        # A group of zeros has an arbitrary scale, which must not set the scale of its row.
        group_scales *= (codes != 0).any(-1)
        scales = row_scales(group_scales, integers.INT8_LIMIT / self.limit)
        ratios = group_scales / scales[:, None]
        if self.limit > 1 and not rows.is_meta:  # the search itself gives ternary rows back
            again, *found = recovery.folded_groups(groups, self.limit)
            codes[again], scales[again], ratios[again] = found
        return {"codes": self.pack(codes.flatten(1)), "scales": scales, "ratios": ratios}


@dataclass(frozen=True)
class Ternary(PackedGroups):
    """The two-bit grid, at five codes a byte."""

    bits: int = 2
    encoding = "ternary"

    def layout(self, shape: Shape) -> Layout:
        return super().layout(shape) | _rows(shape[0], ceil_div(shape[1], packing.TRITS_PER_BYTE))

    def pack(self, codes: Tensor) -> Tensor:
        return packing.pack_trits((codes + 1).view(torch.uint8))


@dataclass(frozen=True)
class Nvfp4(Codec):
    """Searched block scales under one scale for the whole tensor."""

    is_convrot: bool = field(default=False, compare=False)  # which changes the search alone
    encoding = "nvfp4"

    @property
    def candidates(self) -> nvfp4.Candidates:
        return nvfp4.convrot_scales if self.is_convrot else nvfp4.wide_scales

    def layout(self, shape: Shape) -> Layout:
        n, k = shape
        return {
            "codes": Slot((n, k // 2), torch.uint8),
            "block_scales": Slot((n, k // nvfp4.BLOCK), torch.uint8),
            "scale": Slot((1,), torch.float32),
        }

    def encode(self, weight: Tensor) -> Tensors:
        codes, block_scales, scale = nvfp4.encode_weight(weight, candidates=self.candidates)
        return {"codes": codes, "block_scales": block_scales, "scale": scale}

    def matrix(self, tensors: Tensors, k: int) -> Matrix:
        codes, blocks = tensors["codes"], tensors["block_scales"]
        return Matrix("nvfp4", k, codes, tensors["scale"].expand(codes.shape[0]), blocks)
