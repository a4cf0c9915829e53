"""The codebook ops as `nl.ops` offers them: arguments checked, and open to `torch.compile`."""

from numbers import Integral

import torch
from torch import Tensor

from narrowlab.numerics import packing
from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops import codebook
from narrowlab.ops.arguments import FLOATS, delivered, expect, expect_rows
from narrowlab.ops.codebook.reference import CodebookWeight, pack
from narrowlab.ops.dispatch import expect_impl
from narrowlab.ops.entry import Entry
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.plan import TENSORS


def matmul_packed_weight(
    x: Tensor,
    packed: Tensor,
    row_norms: Tensor,
    centroids: Tensor,
    *,
    bits: int,
    out_features: int,
    in_features: int,
    bias: Tensor | None = None,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """x·Wᵀ + bias, where W[n, k] = row_norms[n]·centroids[index[n, k]]. It does not rotate.

    `x` is (..., in_features). It, `row_norms` and `bias` may each be bf16, fp16 or fp32. `packed`
    is what `pack_indices` gives, and `centroids` are 2**bits fp32 values. Sums are in fp32, and
    the result has the dtype of `x`, to which tensor cores also round the weights.
    """
    sizes = _sizes(bits, out_features, in_features)
    return _matmul(x, packed, row_norms, centroids, bias, *sizes, impl, out=out)


def pack_indices(
    indices: Tensor, *, bits: int, impl: str = "auto", out: Tensor | None = None
) -> Tensor:
    """An (N, K) integer matrix as ⌈N·K·bits/8⌉ bytes: row after row, low bit first, unpadded."""
    bits = _whole("bits", bits, most=8)
    if not isinstance(indices, Tensor) or indices.is_floating_point() or indices.is_complex():
        kind = getattr(indices, "dtype", type(indices).__name__)
        raise TypeError(f"indices must be a tensor of integers, not {kind}")
    if indices.numel() and not torch.compiler.is_compiling():
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= 2**bits:
            raise ValueError(f"{bits}-bit indices run from 0 to {2**bits - 1}, not {low} to {high}")
    expect_impl("pack_indices", impl, "reference")
    return delivered(pack(indices, bits), out)


def unpack_indices(
    packed: Tensor,
    *,
    bits: int,
    out_features: int,
    in_features: int,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `pack_indices`, as uint8."""
    expect_impl("unpack_indices", impl, "reference")
    bits, n, k = _sizes(bits, out_features, in_features)
    _check_stream(packed, bits, n, k)
    return delivered(packing.unpack_bits(packed, bits, n * k).view(n, k), out)


def _sizes(bits: int, n: int, k: int) -> tuple[int, int, int]:
    return _whole("bits", bits, most=8), _whole("out_features", n), _whole("in_features", k)


def _whole(name: str, value: int, most: int = 2**31 - 2**10) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)


def _check_stream(packed: Tensor, bits: int, n: int, k: int) -> None:
    size = ceil_div(n * k * bits, 8)
    if isinstance(packed, TENSORS) and packed.numel() != size:
        raise ValueError(
            f"packed must hold {size} bytes for {n}×{k} {bits}-bit indices, not {packed.numel()}"
        )
    expect("packed", packed, (size,), torch.uint8)


def _plan_matmul(
    plan: PlanBuilder,
    x: Tensor,
    packed: Tensor,
    row_norms: Tensor,
    centroids: Tensor,
    bias: Tensor | None,
    bits: int,
    n: int,
    k: int,
    impl: str,
) -> Tensor:
    _check_stream(packed, bits, n, k)
    expect("x", x, None, *FLOATS)
    expect_rows("this weight", x, k)
    expect("centroids", centroids, (2**bits,), torch.float32)
    expect("row_norms", row_norms, (n,), *FLOATS)
    if bias is not None:
        expect("bias", bias, (n,), *FLOATS)
    weight = CodebookWeight(packed, row_norms, centroids, bits, n, k)
    y = codebook.linear.plan(plan, plan.rows(x), weight, bias, impl=impl)
    return plan.reshape(y, *x.shape[:-1], n)


_matmul = Entry(
    "matmul_packed_weight", _plan_matmul, lambda x, *rest: x.new_empty(*x.shape[:-1], rest[-3])
)
