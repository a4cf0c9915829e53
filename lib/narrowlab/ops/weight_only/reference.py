"""The specifications of the weight-only ops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics import integers, nvfp4
from narrowlab.numerics.swizzle import swizzle, unswizzle

GATED = ("swiglu", "geglu")
ACTIVATIONS = (*GATED, "gelu")


class PackedWeight(NamedTuple):
    """An (N, K) weight in `w4a16` or `w8a16`. The kernels read these tensors as they are."""

    codes: Tensor  # uint8 (N, K/2) E2M1, the even column low; or int8 (N, K)
    scales: Tensor  # fp32: (1,) for the whole tensor; or (N,)
    block_scales: Tensor | None = None  # uint8 E4M3, one for 16 columns, swizzled; or None

    @property
    def bits(self) -> int:
        return 8 if self.block_scales is None else 4

    @property
    def shape(self) -> tuple[int, int]:
        n, row_bytes = self.codes.shape
        return n, row_bytes * 8 // self.bits


def quantize(weight: Tensor, bits: int) -> PackedWeight:
    if bits == 8:  # a quarter at a time, which bounds the fp32 copies
        pieces = [integers.quantize_rows(rows.float(), 127) for rows in weight.chunk(4)]
        return PackedWeight(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))
    codes, block_scales, scale = nvfp4.encode_weight(weight)
    return PackedWeight(codes, scale, swizzle(block_scales))


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    codes, scales, block_scales = weight
    if block_scales is None:
        return (codes * scales[:, None]).to(dtype)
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
