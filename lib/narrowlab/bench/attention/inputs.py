"""Queries, keys and values that are hard for 8 bits in different ways."""

import torch
from torch import Tensor

SINK_NATS = 8


def synthetic(kind: str, heads: int, tokens: int, width: int, seed: int = 0) -> list[Tensor]:
    """Q, K and V on the CPU, each fp32 (1, heads, tokens, width), laid out as a projection's."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (torch.randn(1, tokens, heads, width, generator=generator) for _ in "qkv")
    if kind == "outliers":  # four channels, which in the keys are also far from zero
        wide = torch.randperm(width, generator=generator)[:4]
        k[..., wide] = 10 * k[..., wide] + 20
        v[..., wide] *= 10
    elif kind == "sink":  # all queries share one channel, which only the first key has
        q[..., 0], k[..., 0], k[:, 0] = 4, 0, 0
        k[:, 0, :, 0] = SINK_NATS * width**0.5 / 4
    return [one.transpose(1, 2) for one in (q, k, v)]
