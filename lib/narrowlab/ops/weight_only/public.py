"""The weight-only ops as `nl.ops` offers them: arguments checked, and open to `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import padded_shape
from narrowlab.ops import weight_only
from narrowlab.ops.arguments import delivered, expect, expect_rows
from narrowlab.ops.dispatch import expect_impl
from narrowlab.ops.entry import Entry
from narrowlab.ops.weight_only.reference import PackedWeight
from narrowlab.results.wording import suggest
from narrowlab.runtime.builder import PlanBuilder

GROUPS = (128, 64, 32)
# Each with its bits and its group.
FORMATS = {"w8a16": (8, 0), "w4a16": (4, 0)} | {f"int4g{group}": (4, group) for group in GROUPS}
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def layout(bits: int, n: int, k: int, group: int = 0) -> Layout:
    """The shape and dtype of each tensor of a `PackedWeight`."""
    if group:
        return {"codes": ((n, k // 2), torch.uint8), "scales": ((n, k // group), torch.float16)}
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
    """An (N, K) float weight in `w4a16`, `w8a16` or `int4g*`. 16, or the group, divides K."""
    if (kind := FORMATS.get(format.lower())) is None:
        raise ValueError(f"{format!r} is not a weight-only format; {suggest(format, FORMATS)}")
    if weight.ndim != 2 or not weight.is_floating_point() or not weight.numel():
        raise ValueError(f"weight must be a float matrix, not {weight.dtype} {tuple(weight.shape)}")
    expect_impl("quantize_weight", impl, "reference")
    _check("out", out, kind, *weight.shape)
    packed = weight_only.quantize(weight.detach().contiguous(), *kind)
    if not torch.compiler.is_compiling() and not all(end.isfinite() for end in weight.aminmax()):
        raise ValueError("weight holds NaN or infinity")
    for name, source, target in zip(packed._fields, packed, out or (), strict=False):
        if source is not None:
            delivered(source, target, f"out.{name}")
    return out or packed


def dequantize_weight(
    weight: PackedWeight,
    dtype: torch.dtype = torch.bfloat16,
    *,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """The (N, K) weight, each value rounded once to `dtype`."""
    return _dequantize(*_parts(weight), dtype, impl, out=out)


def weight_only_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """x·Wᵀ + bias for `x` of shape (..., K), summed in fp32 and rounded to its dtype."""
    return _linear(x, *_parts(weight), bias, impl, out=out)


def checked(codes: Tensor, scales: Tensor, block_scales: Tensor | None) -> PackedWeight:
    expect("weight.scales", scales, None, torch.float32, torch.float16)
    if codes.ndim != 2 or not codes.numel():
        raise TypeError("weight must be a PackedWeight of a matrix, as quantize_weight returns")
    weight = PackedWeight(codes, scales, block_scales)
    if weight.group not in (0, *GROUPS):
        raise ValueError(f"weight.scales must be for groups of 32, 64 or 128, not {weight.group}")
    _check("weight", weight, (weight.bits, weight.group), *weight.shape)
    return weight


def _parts(weight: PackedWeight) -> PackedWeight:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"weight must be a PackedWeight, not {type(weight).__name__}")
    return weight


def _check(name: str, weight: PackedWeight | None, kind: tuple[int, int], n: int, k: int) -> None:
    bits, group = kind
    if k % (multiple := group or nvfp4.BLOCK):
        raise ValueError(f"this format needs K divisible by {multiple}, got {k}; pad the weight")
    for key, slot in layout(bits, n, k, group).items() if weight else ():
        expect(f"{name}.{key}", getattr(weight, key), *slot)


def _plan_dequantize(
    plan: PlanBuilder,
    codes: Tensor,
    scales: Tensor,
    block_scales: Tensor | None,
    dtype: torch.dtype,
    impl: str,
) -> Tensor:
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(f"dtype must be a float of 16 bits or more, not {dtype}")
    return weight_only.dequantize.plan(plan, checked(codes, scales, block_scales), dtype, impl=impl)


def _plan_linear(
    plan: PlanBuilder,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    block_scales: Tensor | None,
    bias: Tensor | None,
    impl: str,
) -> Tensor:
    n, k = (weight := checked(codes, scales, block_scales)).shape
    expect_rows("this weight", x, k)
    if bias is not None:
        expect("bias", bias, (n,), x.dtype)
    y = weight_only.linear.plan(plan, plan.rows(x), weight, bias, None, impl=impl)
    return plan.reshape(y, *x.shape[:-1], n)


def _empty_weight(*given: Any) -> Tensor:
    return given[0].new_empty(PackedWeight(*given[:3]).shape, dtype=given[3])


_dequantize = Entry("dequantize_weight", _plan_dequantize, _empty_weight)
_linear = Entry(
    "weight_only_linear",
    _plan_linear,
    lambda x, codes, *_: x.new_empty(*x.shape[:-1], codes.shape[0]),
)
