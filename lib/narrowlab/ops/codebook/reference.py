"""The specifications of the codebook ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import lloyd_max, packing, sylvester
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.reference import scaled_gemm

ACTIVATION_BITS = 4
SMALLEST_NORM = 1e-10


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


def _centroids(weight: CodebookWeight) -> Tensor:
    indices = packing.unpack_bits(weight.indices, weight.bits, weight.n * weight.k)
    return weight.centroids.index_select(0, indices.int()).view(weight.n, weight.k)


def decode(weight: CodebookWeight, dtype: torch.dtype) -> Tensor:
    """Each value is rounded once."""
    return _centroids(weight).mul_(weight.norms[:, None]).to(dtype)


def linear(x: Tensor, weight: CodebookWeight, bias: Tensor | None) -> Tensor:
    """x·Wᵀ + bias for (M, K) `x`, in fp32 from the exact weight, rounded once at the end."""
    y = x.float() @ decode(weight, torch.float32).T
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def linear_int8(
    a: Matrix, weight: CodebookWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The same for int8 tokens, against int8 centroids. Sums are exact."""
    assert weight.step is not None
    b = Matrix("int8", weight.k, _centroids(weight), weight.norms.float() * weight.step)
    return scaled_gemm(a, b, bias, dtype)


def rotate(x: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    """(M, K) `x` rotated in fp32, and rounded once to its dtype."""
    return sylvester.rotate(x, permutation, signs).to(x.dtype)


def quantize(x: Tensor, permutation: Tensor, signs: Tensor) -> Matrix:
    """Each rotated token, over its norm, as the int8 levels of its nearest 4-bit centroids.

    Its scale is its norm times the unit of those levels.
    """
    book = lloyd_max.codebook(ACTIVATION_BITS, x.shape[1])
    norms = x.float().square().sum(1).sqrt_()
    unit = sylvester.rotate(x, permutation, signs).div_(norms[:, None] + SMALLEST_NORM)
    nearest = torch.bucketize(unit, unit.new_tensor(book.boundaries), out_int32=True)
    codes = x.new_tensor(book.levels, dtype=torch.int8).index_select(0, nearest.flatten())
    return Matrix("int8", x.shape[1], codes.view(x.shape), norms.mul_(book.step))
