"""`nl.ops.attention`: what `scaled_dot_product_attention` takes, and where each call goes."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.arguments import FLOATS, delivered, expect, needs_gradient
from narrowlab.ops.attention import attend, quantize
from narrowlab.ops.attention.reference import PV_TYPES, Quantized
from narrowlab.ops.dispatch import FallbackWarning, expect_impl
from narrowlab.ops.entry import Entry
from narrowlab.results.wording import suggest
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import autocast_dtype

WIDTHS = (64, 128)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    pv: str = "fp8",
    *,
    impl: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """`scaled_dot_product_attention`, with Q·Kᵀ in rotated int8 and P·V in "fp8" or "bf16".

    `q` is (..., heads, L, D), and `k` and `v` are (..., KV heads, S, D). A call that the kernels
    cannot take runs torch's attention, and a `FallbackWarning` says why.
    """
    pv = checked_pv(pv)
    expect_impl("attention", impl, *attend.impls)
    for name, one in (("q", q), ("k", k), ("v", v)):
        expect(name, one, None, *FLOATS, torch.float64)
    if (dtype := autocast_dtype(q)) and q.dtype != torch.float64:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if reason := why_not(q, k, v, attn_mask, enable_gqa):
        if impl != "auto":
            raise ValueError(f"attention's impl {impl!r} does not apply: {reason}")
        result = _dense(q, k, v, attn_mask, is_causal, scale, enable_gqa)  # which may refuse it
        warn_dense(reason)
        return delivered(result, out)

    shape, biases = q.shape, None
    if attn_mask is not None:
        biases = attn_mask.expand(*shape[:-1], k.shape[-2])[..., :1, :]
    q, k, v = _with_heads(q), _with_heads(k), _with_heads(v)
    k, v = (one.expand(q.shape[0], -1, -1, -1) for one in (k, v))
    if biases is not None:
        biases = _with_heads(biases)[:, :, 0]
        if biases.stride(1) and k.shape[1] != q.shape[1]:  # heads that share keys, but no mask
            k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
        biases = biases[:, : k.shape[1]]
    factor = shape[-1] ** -0.5 if scale is None else float(scale)
    arguments = q, k, v, biases, bool(is_causal), factor, pv, impl
    if out is not None and len(shape) == 4 == out.ndim and out.transpose(1, 2).is_contiguous():
        expect("out", out, shape, q.dtype)
        _entry(*arguments, out=out.transpose(1, 2))
        return out
    return delivered(_entry(*arguments).transpose(1, 2).reshape(shape), out)


def checked_pv(pv: str) -> str:
    if not isinstance(pv, str) or pv.lower() not in PV_TYPES:
        raise ValueError(f"pv cannot be {pv!r}; {suggest(str(pv), PV_TYPES)}")
    return pv.lower()


def why_not(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> str | None:
    if needs_gradient(q, k, v, mask):
        return "it needs a gradient; for inference, use torch.no_grad()"
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype:
        return "its inputs are not all bf16, fp16 or fp32"
    if q.is_nested or not 2 <= q.ndim == k.ndim or not (q.numel() and k.numel()):
        return "its inputs are empty, nested, or of different ranks"
    if q.shape[-1] not in WIDTHS or q.shape[-1] != k.shape[-1] or k.shape != v.shape:
        return "its heads are not all of 64 or of 128 channels, with keys and values of one shape"
    heads, kv_heads = (q.shape[-3], k.shape[-3]) if q.ndim > 2 else (1, 1)
    is_shared = kv_heads == 1 or (enable_gqa and heads % kv_heads == 0)
    is_batched = q.shape[:-3] == k.shape[:-3] or all(size == 1 for size in k.shape[:-3])
    if not ((heads == kv_heads or is_shared) and is_batched):
        return "its keys have other heads or another batch than its queries"
    if mask is None:
        return None
    sizes = zip(mask.shape[::-1], (k.shape[-2], *q.shape[-2::-1]), strict=False)
    fits = mask.ndim <= q.ndim and all(size == 1 or size == whole for size, whole in sizes)
    if not fits or mask.dtype not in (torch.bool, *FLOATS):
        return "its mask does not fit its scores"
    if mask.ndim > 1 and mask.shape[-2] > 1 and mask.stride(-2):
        return "its mask has a row for each query"
    return None


@torch.compiler.assume_constant_result  # so that the compiler calls it while it traces
def warn_dense(reason: str) -> None:
    warnings.warn(f"attention runs torch's, unquantized: {reason}", FallbackWarning, stacklevel=1)


def _with_heads(x: Tensor) -> Tensor:
    """As (B, heads, tokens, D)."""
    return x if x.ndim == 4 else x[None, None].flatten(0, -4)


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if mask is not None and is_causal:  # torch takes only one of them
        later = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu_(1)
        mask = mask & ~later if mask.dtype == torch.bool else mask.where(~later, -torch.inf)
    options = {"scale": scale, "enable_gqa": enable_gqa, "is_causal": is_causal and mask is None}
    return functional.scaled_dot_product_attention(q, k, v, mask, **options)  # type: ignore[arg-type]


def _plan(
    plan: PlanBuilder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    pv: str,
    impl: str,
) -> Tensor:
    if mask is not None:
        mask = plan.call(_as_biases, mask, into=plan.empty(mask.shape, torch.float32))
    first = "reference" if impl == "reference" else "auto"
    given = Quantized(*quantize.plan(plan, q, k, v, mask, scale, pv, impl=first))
    return attend.plan(plan, given, q.shape[2], is_causal, q.dtype, impl=impl)


def _as_biases(mask: Tensor) -> Tensor:
    biases = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    return biases.to(torch.float32, copy=True)


_entry = Entry("attention", _plan, lambda q, *_: q.new_empty(q.transpose(1, 2).shape))
