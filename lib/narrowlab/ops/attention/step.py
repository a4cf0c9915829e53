"""Attention for one new token of each sequence, whose key and value then join the cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import BadArgument, expect
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.elementwise import rope
from narrowlab.ops.entry import Entry
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel

# Tuned on an H200. A block's warps each take TURNS tiles of 16 keys before another block helps.
WARPS, TURNS, MOST_BLOCKS = 8, 2, 32


class Past(NamedTuple):
    """One layer's cache. Its extent is on the device, so that a captured call follows it."""

    keys: Tensor  # (B, KV heads, capacity, D)
    values: Tensor
    starts: Tensor  # int32 (B,): each sequence's first column, after its padding
    length: Tensor  # int32 (1,): the columns in use, and so the new token's; below the capacity
    arrivals: Tensor  # int32 zeros, (B, heads), in which the kernel's blocks count each other


class Heads(NamedTuple):
    """How a layer's heads attend."""

    scale: float
    window: int | None = None  # the tokens that a query sees, with its own
    q_gains: Tensor | None = None  # (D,), of an RMSNorm on each head
    k_gains: Tensor | None = None
    eps: float = 0.0

    def turned(self, q: Tensor, k: Tensor, turns: Tensor, turn: Any) -> tuple[Tensor, Tensor]:
        """(B, S, heads, D) `q` and `k`, through `norm_rope` or its reference."""
        rest = turns, self.eps, True
        return turn(q, self.q_gains, *rest), turn(k, self.k_gains, *rest)


def reference(q: Tensor, k: Tensor, v: Tensor, turns: Tensor, past: Past, heads: Heads) -> Tensor:
    """`q` is (B, 1, heads, D), `k` and `v` are (B, 1, KV heads, D), and `turns` is (B, 1, D/2).

    Queries and keys are rounded once they have been turned, and the result at the end.
    """
    q, k = heads.turned(q, k, turns, rope.reference)
    keys, values, starts, length, _ = past
    for cache, new in ((keys, k), (values, v)):
        cache.index_copy_(2, length.long(), new.transpose(1, 2))
    reach = int(length) + 1 if q.is_cpu else keys.shape[2]  # a graph cannot read the length
    columns = torch.arange(reach, device=q.device)
    first = starts.maximum(length - heads.window + 1) if heads.window else starts
    unseen = ((columns < first[:, None]) | (columns > length))[:, None, None]
    grouped = q.float().view(*keys.shape[:2], -1, q.shape[3])
    scores = (grouped @ keys[:, :, :reach].float().mT * heads.scale).masked_fill(unseen, -torch.inf)
    mixed = scores.softmax(3) @ values[:, :, :reach].float().masked_fill(unseen.mT, 0)
    return mixed.view(q.shape).to(q.dtype)


def _cuda(
    plan: PlanBuilder,
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    turns: Tensor,
    past: Past,
    heads: Heads,
) -> None:
    (batch, _, count, width), (_, kv_count, capacity, _) = q.shape, past.keys.shape
    require(q.itemsize == 2, "needs bf16 or fp16 inputs")
    require(width in (64, 128, 256), "needs heads of 64, 128 or 256 channels")
    served, rows = min(count // kv_count, 8), batch * kv_count * ceil_div(count // kv_count, 8)
    require(rows < 2**16, "has too many sequences")
    blocks = max(1, min(plan.target.multiprocessors // rows, MOST_BLOCKS))
    blocks = min(blocks, ceil_div(1 + ceil_div(capacity - 1, 16), WARPS * TURNS))
    defines = {"D": width, "HEADS": count, "KV_HEADS": kv_count, "WARPS": WARPS, "TURNS": TURNS}
    defines |= {"NORM": heads.q_gains is not None, "BF16": q.dtype == torch.bfloat16}
    partial = width + 4  # floats
    shape = "P" * 13 + "iiff", 32 * WARPS, defines, 4 * WARPS * served * partial
    kernel = cuda_kernel(plan.target, "attention_step", *shape)
    gains = plan.cast(heads.q_gains, q.dtype), plan.cast(heads.k_gains, q.dtype)
    partials = plan.empty((rows, blocks, served, partial), torch.float32)
    tensors = q, k, v, *gains, plan.dense(turns).view(torch.float32), *past, partials, y
    numbers = capacity, min(heads.window or capacity, capacity), heads.scale, heads.eps
    plan.launch(kernel, (blocks, rows), *tensors, *numbers)


def _plan(
    plan: PlanBuilder, q: Tensor, k: Tensor, v: Tensor, turns: Tensor, past: Past, heads: Heads
) -> Tensor:
    (batch, _, count, width), (_, kv_count, capacity, _) = q.shape, past.keys.shape
    if count % kv_count or width % 2:
        raise ValueError(f"{count} heads of {width} channels cannot share {kv_count} rotary keys")
    cache, new = (batch, kv_count, capacity, width), (batch, 1, kv_count, width)
    expect("q", q, (batch, 1, count, width), q.dtype)
    for name, tensor, shape, dtype in [
        ("k", k, new, q.dtype),
        ("v", v, new, q.dtype),
        ("turns", turns, (batch, 1, width // 2), torch.complex64),
        ("keys", past.keys, cache, q.dtype),
        ("values", past.values, cache, q.dtype),
        ("starts", past.starts, (batch,), torch.int32),
        ("length", past.length, (1,), torch.int32),
        ("arrivals", past.arrivals, (batch, count), torch.int32),
    ]:
        expect(name, tensor, shape, dtype)
    if heads.q_gains is not None or heads.k_gains is not None:
        for name, gains in (("q_gains", heads.q_gains), ("k_gains", heads.k_gains)):
            expect(name, gains, (width,), getattr(gains, "dtype", q.dtype))
    if not all(one.is_contiguous() and plan.is_aligned(one) for one in past):
        raise BadArgument("the cache must be contiguous and aligned, or a write would be lost")
    return op.plan(plan, q, k, v, turns, past, heads)


op = Op(
    "attention_step",
    reference,
    lambda plan, q, *_: plan.empty(q.shape, q.dtype),
    Impl("cuda", _cuda),
    sample=lambda *given: given,
)
attend = Entry("attention_step", _plan)
