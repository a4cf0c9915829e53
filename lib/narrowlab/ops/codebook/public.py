"""The codebook ops as `nl.ops` offers them: arguments checked, and open to `torch.compile`."""

from numbers import Integral

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops import codebook
from narrowlab.ops.arguments import expect, expect_apart, expect_floats, refuse_gradient
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.opaque import register
from narrowlab.ops.weight_only.public import check_input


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
    bits, n, k = _check_stream(packed, bits, out_features, in_features)
    device = packed.device
    expect_floats("x", x, x)
    check_input(x, k, device)
    expect("centroids", centroids, (2**bits,), torch.float32, device)
    _expect_vector("row_norms", row_norms, n, x)
    if bias is not None:
        _expect_vector("bias", bias, n, x)
    refuse_gradient("matmul_packed_weight", x, row_norms, centroids, bias, out)
    rows = (x if x.ndim == 2 else x.reshape(-1, k)).contiguous()
    if out is not None:
        expect("out", out, (*x.shape[:-1], n), x.dtype, device)
        inputs = {"x": rows, "row_norms": row_norms, "centroids": centroids, "bias": bias}
        for name, other in inputs.items():
            if other is not None:
                expect_apart("out", out, name, other)
    if torch.compiler.is_compiling():
        y = torch.ops.narrowlab.codebook_linear(
            rows, packed, row_norms, centroids, bias, bits, impl
        )
        y = y.view(*x.shape[:-1], n)
        return y if out is None else out.copy_(y)
    target = None if out is None else out.view(-1, n)
    y = _linear(rows, CodebookWeight(packed, row_norms, centroids, bits, n, k), bias, target, impl)
    if out is not None:
        return out
    return y if x.ndim == 2 else y.view(*x.shape[:-1], n)


def pack_indices(
    indices: Tensor, *, bits: int, impl: str = "auto", out: Tensor | None = None
) -> Tensor:
    """An (N, K) integer matrix as ⌈N·K·bits/8⌉ bytes: row after row, low bit first, unpadded."""
    bits = _whole("bits", bits, most=8)
    if not isinstance(indices, Tensor) or indices.is_floating_point() or indices.is_complex():
        raise TypeError(f"indices must be a tensor of integers, not {_kind(indices)}")
    if indices.numel() and not torch.compiler.is_compiling():
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= 2**bits:
            raise ValueError(f"{bits}-bit indices run from 0 to {2**bits - 1}, not {low} to {high}")
    return _delivered(codebook.pack(indices, bits, impl=impl), out)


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
    sizes = _check_stream(packed, bits, out_features, in_features)
    return _delivered(codebook.unpack(packed, *sizes, impl=impl), out)


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    expect("out", out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def _whole(name: str, value: int, most: int = 2**31 - 2**10) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)


def _check_stream(packed: Tensor, bits: int, n: int, k: int) -> tuple[int, int, int]:
    bits, n, k = _whole("bits", bits, most=8), _whole("out_features", n), _whole("in_features", k)
    if not isinstance(packed, Tensor):
        raise TypeError(f"packed must be a tensor, not {_kind(packed)}")
    if packed.numel() != (size := ceil_div(n * k * bits, 8)):
        raise ValueError(
            f"packed must hold {size} bytes for {n}×{k} {bits}-bit indices, not {packed.numel()}"
        )
    expect("packed", packed, (size,), torch.uint8, packed.device)
    return bits, n, k


def _expect_vector(name: str, vector: Tensor, n: int, x: Tensor) -> None:
    expect_floats(name, vector, x)
    expect(name, vector, (n,), vector.dtype, vector.device)


def _linear(
    x: Tensor, weight: CodebookWeight, bias: Tensor | None, out: Tensor | None, impl: str
) -> Tensor:
    if x.shape[0] == 0:
        return x.new_empty(0, weight.n)
    return codebook.linear(x, weight, bias, out, impl=impl)


def _opaque(
    x: Tensor,
    packed: Tensor,
    norms: Tensor,
    centroids: Tensor,
    bias: Tensor | None,
    bits: int,
    impl: str,
) -> Tensor:
    weight = CodebookWeight(packed, norms, centroids, bits, len(norms), x.shape[1])
    return _linear(x.contiguous(), weight, bias, None, impl)


register("codebook_linear", _opaque, lambda x, _, norms, *rest: x.new_empty(x.shape[0], len(norms)))
