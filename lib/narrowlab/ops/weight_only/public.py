"""The weight-only ops as `nl.ops` offers them: arguments checked, and open to `torch.compile`."""

import torch
from torch import Tensor

from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import padded_shape
from narrowlab.ops import weight_only
from narrowlab.ops.arguments import expect, expect_apart, needs_gradient
from narrowlab.ops.opaque import register
from narrowlab.ops.weight_only.reference import GATED, PackedWeight
from narrowlab.results.wording import suggest

BITS = {"w4a16": 4, "w8a16": 8}
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def layout(bits: int, n: int, k: int) -> Layout:
    """The shape and dtype of each tensor of a `PackedWeight`."""
    if bits == 8:
        return {"codes": ((n, k), torch.int8), "scales": ((n,), torch.float32)}
    return {
        "codes": ((n, k // 2), torch.uint8),
        "scales": ((1,), torch.float32),
        "block_scales": (padded_shape(n, k // nvfp4.BLOCK), torch.uint8),
    }


def quantize_weight(
    weight: Tensor, format: str = "w4a16", *, impl: str = "auto", out: PackedWeight | None = None
) -> PackedWeight:
    """An (N, K) float weight in `w4a16` or `w8a16`. K must be a multiple of 16."""
    if (bits := BITS.get(format.lower())) is None:
        raise ValueError(f"{format!r} is not a weight-only format; {suggest(format, BITS)}")
    if weight.ndim != 2 or not weight.is_floating_point() or not weight.numel():
        raise ValueError(f"weight must be a float matrix, not {weight.dtype} {tuple(weight.shape)}")
    n, k = weight.shape
    _check_k(k)
    if out is not None:
        _check_packed("out", out, bits, n, k, weight.device)
    packed = weight_only.quantize(weight.detach().contiguous(), bits, impl=impl)
    if not torch.compiler.is_compiling() and not packed.scales.isfinite().all():
        raise ValueError("weight holds NaN or infinity")
    for target, source in zip(out or (), packed, strict=False):
        if target is not None and source is not None:
            target.copy_(source)
    return out or packed


def dequantize_weight(
    weight: PackedWeight,
    dtype: torch.dtype = torch.bfloat16,
    *,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """The (N, K) weight, each value rounded once to `dtype`."""
    n, k = _check_weight(weight)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(f"dtype must be a float of 16 bits or more, not {dtype}")
    if out is not None:
        expect("out", out, (n, k), dtype, weight.codes.device)
    run = (
        torch.ops.narrowlab.weight_only_dequantize if torch.compiler.is_compiling() else _dequantize
    )
    values = run(*weight, dtype, impl)
    return values if out is None else out.copy_(values)


def weight_only_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """x·Wᵀ + bias for `x` of shape (..., K), summed in fp32 and rounded to its dtype."""
    (n, k), device = _check_weight(weight), weight.codes.device
    check_input(x, k, device)
    if bias is not None:
        expect("bias", bias, (n,), x.dtype, device)
    if needs_gradient(x, bias, out):
        raise RuntimeError("this op has no gradient; a layer from nl.quantize has")
    rows = x.reshape(-1, k).contiguous()
    if out is None:
        return linear(rows, weight, bias, None, None, impl).view(*x.shape[:-1], n)
    expect("out", out, (*x.shape[:-1], n), x.dtype, device)
    expect_apart("out", out, "x", rows)
    linear(rows, weight, bias, None, out.view(-1, n), impl)
    return out


def check_input(x: Tensor, k: int, device: torch.device) -> None:
    if x.ndim == 0 or x.shape[-1] != k or not x.is_floating_point() or x.device != device:
        raise ValueError(
            f"x must be floats of shape (..., {k}) on {device}, "
            f"not {x.dtype} of shape {tuple(x.shape)} on {x.device}"
        )


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
    impl: str,
) -> Tensor:
    """For contiguous (M, K) `x`, and arguments that have been checked."""
    if torch.compiler.is_compiling():
        y = torch.ops.narrowlab.weight_only_linear(x, *weight, bias, activation, impl)
        return y if out is None else out.copy_(y)
    if x.shape[0] == 0:
        return _empty(x, weight.codes, activation) if out is None else out
    return weight_only.linear(x, weight, bias, activation, out, impl=impl)


def _check_k(k: int) -> None:
    if k % nvfp4.BLOCK or not k:
        raise ValueError(f"weight-only formats need K divisible by 16, got {k}; pad the weight")


def _check_weight(weight: PackedWeight) -> tuple[int, int]:
    if not isinstance(weight, PackedWeight) or weight.codes.ndim != 2 or not weight.codes.numel():
        raise TypeError("weight must be a PackedWeight of a matrix, as quantize_weight returns")
    n, k = weight.shape
    _check_k(k)
    _check_packed("weight", weight, weight.bits, n, k, weight.codes.device)
    return n, k


def _check_packed(
    name: str, weight: PackedWeight, bits: int, n: int, k: int, device: torch.device
) -> None:
    for key, (shape, dtype) in layout(bits, n, k).items():
        expect(f"{name}.{key}", getattr(weight, key), shape, dtype, device)


def _empty(x: Tensor, codes: Tensor, activation: str | None) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[0] // (2 if activation in GATED else 1)))


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    blocks: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    impl: str,
) -> Tensor:
    return linear(x.contiguous(), PackedWeight(codes, scales, blocks), bias, activation, None, impl)


def _dequantize(
    codes: Tensor, scales: Tensor, blocks: Tensor | None, dtype: torch.dtype, impl: str
) -> Tensor:
    return weight_only.dequantize(codes, scales, blocks, dtype, impl=impl)


register("weight_only_linear", _linear, lambda x, codes, *rest: _empty(x, codes, rest[-2]))
register(
    "weight_only_dequantize",
    _dequantize,
    lambda codes, scales, blocks, dtype, impl: codes.new_empty(
        PackedWeight(codes, scales, blocks).shape, dtype=dtype
    ),
)
