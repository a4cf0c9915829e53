"""Uniform int4 with one fp16 scale a group: the grid of GPTQ, AWQ and vLLM."""

import torch
from torch import Tensor

from narrowlab.numerics import packing

LOWEST, HIGHEST = -8, 7
# Of the scale that clips nothing. The first three find that of a weight decoded to bf16 again.
FRACTIONS = (1, 1 + 2**-8, 1 - 2**-8, *(1 - step / 32 for step in range(1, 11)))


def encode(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """(N, K/2) codes, offset by 8 with the even column low, and their (N, K/group) scales.

    Each scale is searched for the least squared error, and is exact in bf16 too.
    """
    groups = rows.float().unflatten(1, (-1, group))
    full = unclipped(groups)
    scales, least = torch.ones_like(full), torch.full_like(full, torch.inf)
    for fraction in FRACTIONS:
        candidate = storable(full * fraction)
        error = _rounded(groups, candidate).mul_(candidate).sub_(groups).square_().sum(-1, True)
        scales, least = torch.where(error < least, candidate, scales), torch.minimum(error, least)
    return pack(_rounded(groups, scales).flatten(1)), scales.squeeze(-1).half()


def unclipped(groups: Tensor) -> Tensor:
    """The least scale that clips nothing along the last dimension, which is kept."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.maximum(low * (1 / LOWEST), high * (1 / HIGHEST))


def storable(scales: Tensor) -> Tensor:
    """The nearest positive scales that are exact in fp16 and in bf16, as fp32."""
    return scales.clamp(2**-24, 65280).bfloat16().half().float()


def pack(values: Tensor) -> Tensor:
    return packing.pack_bits((values - LOWEST).to(torch.uint8), 4)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Exactly, in fp32."""
    values = packing.unpack_bits(codes, 4, 2 * codes.shape[1]).float().add_(LOWEST)
    return values.unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None]).flatten(1)


def _rounded(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).round_().clamp_(LOWEST, HIGHEST)
