"""The specifications of the weight-only ops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics import int4, integers, nvfp4
from narrowlab.numerics.swizzle import swizzle, unswizzle

GATED = ("swiglu", "geglu")
ACTIVATIONS = (*GATED, "gelu")


class PackedWeight(NamedTuple):
    """An (N, K) weight in `w4a16`, `w8a16` or `int4g*`. The kernels read these as they are."""

    codes: Tensor  # uint8 (N, K/2), the even column low; or for w8a16, int8 (N, K)
    scales: Tensor  # fp32 (1,) for w4a16; fp32 (N,) for w8a16; fp16 (N, K/group) for int4
    block_scales: Tensor | None = None  # for w4a16: uint8 E4M3, one for 16 columns, swizzled

    @property
    def bits(self) -> int:
        return 8 if self.block_scales is None and self.scales.ndim != 2 else 4

    @property
    def shape(self) -> tuple[int, int]:
        n, row_bytes = self.codes.shape
        return n, row_bytes * 8 // self.bits

    @property
    def group(self) -> int:
        """The columns that share a scale in int4, and else 0."""
        return self.shape[1] // (self.scales.shape[1] or 1) if self.scales.ndim == 2 else 0


def quantize(weight: Tensor, bits: int, group: int = 0) -> PackedWeight:
    if bits == 4 and not group:
        codes, block_scales, scale = nvfp4.encode_weight(weight)
        return PackedWeight(codes, scale, swizzle(block_scales))
    pieces = [  # a quarter at a time, which bounds the fp32 copies
        int4.encode(rows, group) if group else integers.quantize_rows(rows.float(), 127)
        for rows in weight.chunk(4)
    ]
    return PackedWeight(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    codes, scales, block_scales = weight
    if block_scales is None:
        return (int4.decode(codes, scales) if weight.group else codes * scales[:, None]).to(dtype)
    plain = unswizzle(block_scales, codes.shape[0], 2 * codes.shape[1] // nvfp4.BLOCK)
    return nvfp4.decode(codes, plain).mul_(scales).to(dtype)


def activate(u: Tensor, activation: str | None) -> Tensor:
    """The gate is the first half of the columns. GELU is the tanh form."""
    if activation is None:
        return u
    if activation not in GATED:
        return functional.gelu(u, approximate="tanh")
    gate, up = u.chunk(2, -1)
    return up * (functional.silu(gate) if activation == "swiglu" else activate(gate, "gelu"))


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: str | None) -> Tensor:
    """act(x·Wᵀ + bias) for (M, K) `x`, in fp32 from the exact weight, rounded once at the end."""
    u = x.float() @ dequantize(weight, torch.float32).T
    return activate(u if bias is None else u.add_(bias), activation).to(x.dtype)
