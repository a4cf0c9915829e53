"""All weight-only layouts are codebooks, so the codebook's CPU kernel reads them as they are."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics import int4
from narrowlab.numerics.minifloat import decode_e2m1
from narrowlab.ops.codebook.cpu import fill
from narrowlab.ops.codebook.reference import CodebookWeight
from narrowlab.ops.weight_only.reference import PackedWeight, activate


@cache
def _values(bits: int, is_uniform: bool) -> Tensor:
    codes = torch.arange(2**bits, dtype=torch.uint8, device="cpu")
    if is_uniform:
        return codes.float() + int4.LOWEST
    return decode_e2m1(codes) if bits == 4 else codes.view(torch.int8).float()


def linear(
    instruction_set: str,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
) -> Tensor:
    (n, k), bits, group = weight.shape, weight.bits, weight.group
    norms = x.new_ones(n) if group else weight.scales.expand(n).contiguous()
    u = x.new_empty(x.shape[0], n, dtype=torch.float32 if activation else x.dtype)
    indexed = CodebookWeight(weight.codes, norms, _values(bits, group > 0), bits, n, k)
    blocks = weight.scales.half() if group else weight.block_scales
    fill(instruction_set, u, x, indexed, bias, blocks, group, bits == 8)
    return activate(u, activation).to(x.dtype)
