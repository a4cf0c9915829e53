"""The specifications of the codebook ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import packing
from narrowlab.ops.gemm.reference import scaled_gemm
from narrowlab.runtime.device import without_autocast


class CodebookWeight(NamedTuple):
    """The (n, k) weight norms[row]·centroids[index]. The kernels read these tensors as they are."""

    indices: Tensor  # uint8: one stream of `bits`-wide values, low bit first, rows not padded
    norms: Tensor  # (n,) bf16, fp16 or fp32
    centroids: Tensor  # (2**bits,) fp32; or int8, in units of `step`
    bits: int
    n: int
    k: int
    step: Tensor | None = None  # (1,) fp32


def pack(indices: Tensor, bits: int) -> Tensor:
    return packing.pack_bits(indices.flatten().to(torch.uint8), bits)


def unpack(packed: Tensor, bits: int, n: int, k: int) -> Tensor:
    return packing.unpack_bits(packed, bits, n * k).view(n, k)


def _centroids(weight: CodebookWeight) -> Tensor:
    indices = packing.unpack_bits(weight.indices, weight.bits, weight.n * weight.k)
    return weight.centroids.index_select(0, indices.int()).view(weight.n, weight.k)


def decode(into: Tensor, weight: CodebookWeight) -> Tensor:
    """Fill (n, k) `into` with the weight, each value rounded once."""
    return into.copy_(_centroids(weight).mul_(weight.norms[:, None]))


def linear(x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """x·Wᵀ + bias for (M, K) `x`, in fp32 from the exact weight, rounded once at the end."""
    with without_autocast(x.device):
        y = x.float() @ _centroids(weight).mul_(weight.norms[:, None]).T
    y = y if bias is None else y.add_(bias)
    return y.to(x.dtype) if out is None else out.copy_(y)


def linear_int8(
    codes: Tensor, scales: Tensor, weight: CodebookWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The same for int8 tokens with a scale each, against int8 centroids. Sums are exact."""
    assert weight.step is not None
    row_scales = weight.norms.float() * weight.step
    return scaled_gemm(codes, scales, _centroids(weight), row_scales, bias, dtype)
