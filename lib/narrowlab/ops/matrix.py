"""A quantized matrix, of tokens or of weights, as the scaled GEMM takes it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import integers, minifloat, nvfp4, packing

Encoding = Literal["int8", "packed", "ternary", "e4m3", "e5m2", "nvfp4", "bf16"]
INTEGERS = ("int8", "packed", "ternary")  # as `Encoding` in int8_cpu_unpack.h


class Matrix(NamedTuple):
    """Rows of `k` codes, each row with an fp32 scale. docs/formats.md has the layouts."""

    encoding: Encoding
    k: int
    codes: Tensor  # uint8, unless the encoding is int8 or bf16
    scales: Tensor
    block_scales: Tensor | None = None  # for NVFP4: (rows, k/16) E4M3, not swizzled
    ratios: Tensor | None = None  # (rows, groups) fp32, which fold packed codes onto int8
    bits: int = 8  # of a packed code

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def is_integer(self) -> bool:
        return self.encoding in INTEGERS

    def values(self) -> Tensor:
        """Before the row scales: int8 if it `is_integer`, else floats that bf16 holds exactly."""
        codes = self.codes
        if self.block_scales is not None:
            return nvfp4.decode(codes, self.block_scales)
        if self.encoding in ("e4m3", "e5m2"):
            return getattr(minifloat, f"decode_{self.encoding}")(codes)
        if self.encoding == "ternary":
            codes = packing.unpack_trits(codes, self.k).to(torch.int8) - 1
        elif self.encoding == "packed":
            offset = 2 ** (self.bits - 1) - 1
            codes = (packing.unpack_bits(codes, self.bits, self.k) - offset).view(torch.int8)
        return codes if self.ratios is None else integers.fold(codes, self.ratios)
