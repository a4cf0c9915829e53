"""8-bit attention in plain PyTorch, with the kernels' layout and rounding.

Keys come in tiles of 128, and nothing about a tile depends on another. So one pass quantizes them,
and a tile's weights use all of E4M3's range, however far below a sink they lie.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics import hadamard
from narrowlab.numerics.integers import INT8_LIMIT, quantize_rows
from narrowlab.numerics.minifloat import decode_e4m3, encode_e4m3
from narrowlab.numerics.sizes import ceil_div

TILE = 128
ROTATION = 64  # ConvRot's block; a head of 128 channels takes a butterfly first
SAMPLES = 32  # keys, whose mean is taken from all. Any vector may be, since softmax ignores it
HIDDEN = -(2.0**100)  # the bias of a masked key. It is finite, so that no row's sum is empty
PEAK = 8  # a tile's weights and values reach up to 2 to this power
PV_TYPES = {"fp8": torch.uint8, "bf16": torch.bfloat16}
LOG2_E = math.log2(math.e)


class Quantized(NamedTuple):
    """With L queries and S keys padded to whole tiles. Logits are in powers of two.

    The rows of `v` are `interleaved`. With FP8, so are those of `k`, and the `biases` with them.
    """

    q: Tensor  # int8 (B, heads, L, D), rotated
    q_scales: Tensor  # (B, heads, L)
    k: Tensor  # int8 (B, KV heads, S, D), centred and rotated
    k_scales: Tensor  # (B, KV heads, tiles, 4): row r of a tile has scale r // 2 % 4
    biases: Tensor  # (B, KV heads, S)
    is_biased: Tensor  # uint8 (B, KV heads, tiles): whether any of the tile's biases is not zero
    v: Tensor  # E4M3 as uint8, or bf16 (B, KV heads, tiles, D, 128)
    v_exponents: Tensor  # (B, KV heads, tiles), of the tile's scale


def interleaved(count: int, device: torch.device) -> Tensor:
    """The source of each row. In this order, tensor cores give a thread four neighbours' sums."""
    row = torch.arange(count, device=device)
    return row & ~14 | (row & 6) << 1 | (row & 8) >> 2


def query_factor(scale: float, width: int) -> float:
    """It also undoes the butterflies, which double a product."""
    return scale * LOG2_E * ROTATION / width


def quantize(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, pv: str
) -> list[Tensor]:
    """The fields of a `Quantized`. `mask` is fp32 (B, KV heads, S), and is added to the logits.

    A hidden key and its value become zeros, and so affect no scale.
    """
    count, width = k.shape[2:]
    mask = k.new_zeros(k.shape[:3], dtype=torch.float32) if mask is None else mask
    biases = (mask * LOG2_E).clamp_(min=HIDDEN)
    hidden = (biases == HIDDEN)[..., None]
    k, v = (one.float().masked_fill(hidden, 0) for one in (k, v))
    sampled = (2 * torch.arange(SAMPLES, device=k.device) + 1) * count // (2 * SAMPLES)
    k -= k[:, :, sampled].sum(2, True) / (~hidden[:, :, sampled]).sum(2, True).clamp_(min=1)

    q_codes, q_scales = quantize_rows(_rotated(_padded(q)) * query_factor(scale, width), INT8_LIMIT)
    k = _rotated(_padded(k.masked_fill_(hidden, 0)))
    biases = functional.pad(biases, (0, -count % TILE), value=HIDDEN)
    if pv == "fp8":
        order = interleaved(k.shape[2], k.device)
        k, biases = k[:, :, order], biases[:, :, order]
    quarters = k.reshape(*k.shape[:2], -1, TILE // 8, 4, 2 * width).transpose(3, 4)
    k_codes, k_scales = quantize_rows(quarters.flatten(4), INT8_LIMIT)
    is_biased = (biases != 0).unflatten(2, (-1, TILE)).any(3).to(torch.uint8)

    v = _padded(v).unflatten(2, (-1, TILE)).mT[:, :, :, interleaved(width, v.device)]
    exponents = ((v.abs().amax((3, 4)).view(torch.int32) >> 23) - 126 - PEAK).clamp_(min=-126)
    v *= ((127 - exponents) << 23).view(torch.float32)[..., None, None]
    v = encode_e4m3(v) if pv == "fp8" else v.bfloat16()
    keys = (
        k_codes.view(quarters.shape).transpose(3, 4).reshape(k.shape),
        k_scales,
        biases,
        is_biased,
    )
    return [q_codes, q_scales, *keys, v, exponents.float()]


def attend(given: Quantized, length: int, is_causal: bool, dtype: torch.dtype) -> Tensor:
    """(B, `length`, heads, D). Rounded weights are summed, and divide the result, in fp32."""
    (batch, heads, _, width), (_, kv_heads, tiles) = given.q.shape, given.is_biased.shape
    is_fp8, device = given.v.dtype == torch.uint8, given.q.device
    grouped = batch, kv_heads, heads // kv_heads * length, -1
    q, q_scales = (one[:, :, :length].reshape(grouped).float() for one in (given.q, given.q_scales))
    query = torch.arange(length, device=device).repeat(heads // kv_heads)[:, None]
    rows = interleaved(TILE, device).argsort() if is_fp8 else torch.arange(TILE, device=device)
    largest = given.v_exponents.amax(2, True)[..., None]
    mixed, total = torch.zeros_like(q), torch.zeros_like(q_scales)
    most = torch.full_like(total, HIDDEN)
    for tile in range(min(tiles, ceil_div(length, TILE)) if is_causal else tiles):
        keys, v = tile * TILE + rows, given.v[:, :, tile]
        logits = q @ given.k[:, :, keys].float().mT
        logits *= q_scales * given.k_scales[:, :, tile, None, rows // 2 % 4]
        logits += given.biases[:, :, None, keys]
        if is_causal:
            logits.masked_fill_(keys.sort().values > query, -torch.inf)
        peak = logits.amax(3, True).clamp_(min=HIDDEN)
        weights = _rounded(logits.sub_(peak).add_(PEAK).exp2_(), is_fp8)
        new_most = most.maximum(peak)
        old, new, most = (most - new_most).exp2_(), (peak - new_most).exp2_(), new_most
        products = weights @ (decode_e4m3(v) if is_fp8 else v.float()).mT
        v_scale = (given.v_exponents[:, :, tile, None, None] - largest).exp2_()
        mixed.mul_(old).addcmul_(products, new * v_scale)
        total.mul_(old).addcmul_(weights.sum(3, True), new)
    y = (mixed / total * largest.exp2())[..., interleaved(width, device).argsort()]
    return y.view(batch, heads, length, width).transpose(1, 2).to(dtype)


def _padded(x: Tensor) -> Tensor:
    return functional.pad(x, (0, 0, 0, -x.shape[2] % TILE))


def _rotated(x: Tensor) -> Tensor:
    """Tensor cores rotate, and so take bf16."""
    if x.shape[3] == ROTATION:
        return hadamard.rotate(x.bfloat16().float(), ROTATION)
    even, odd = x[..., ::2].float(), x[..., 1::2].float()
    return torch.stack([_rotated(even + odd), _rotated(even - odd)], 4).flatten(3)


def _rounded(weights: Tensor, is_fp8: bool) -> Tensor:
    """Adding 2²⁰ times its binade, or times E4M3's lowest, leaves a weight three fraction bits."""
    if not is_fp8:
        return weights.bfloat16().float()
    large = (weights.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2**-6)
    return weights.add_(large, alpha=2**20).sub_(large, alpha=2**20)
