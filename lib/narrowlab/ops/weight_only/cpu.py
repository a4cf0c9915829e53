"""Both weight-only layouts are codebooks, so the codebook's CPU kernel reads them as they are."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics.minifloat import decode_e2m1
from narrowlab.ops.codebook.cpu import fill
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.weight_only.reference import PackedWeight, activate


@cache
def _values(bits: int) -> Tensor:
    codes = torch.arange(2**bits, dtype=torch.uint8, device="cpu")
    return decode_e2m1(codes) if bits == 4 else codes.view(torch.int8).float()


def linear(
    instruction_set: str,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
) -> Tensor:
    (n, k), bits = weight.shape, weight.bits
    norms = weight.scales.expand(n).contiguous()
    u = x.new_empty(x.shape[0], n, dtype=torch.float32 if activation else x.dtype)
    indexed = CodebookWeight(weight.codes, norms, _values(bits), bits, n, k)
    fill(instruction_set, u, x, indexed, bias, weight.block_scales)
    return activate(u, activation).to(x.dtype)
