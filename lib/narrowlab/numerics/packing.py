"""Small unsigned values packed into bytes along the last dimension, and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

TRITS_PER_BYTE = 5


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """An LSB-first stream of `bits`-wide uint8 values, zero-padded to a whole byte."""
    count = values.shape[-1]
    octets = pad(values, (0, -count % 8)).unflatten(-1, (-1, 8))  # eight values fill `bits` bytes
    packed = octets.new_zeros((*octets.shape[:-1], bits))
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= octets[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= octets[..., index] >> (8 - shift)
    return packed.flatten(-2)[..., : (count * bits + 7) // 8].contiguous()


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of an LSB-first stream, as uint8."""
    octets = pad(packed, (0, -packed.shape[-1] % bits)).unflatten(-1, (-1, bits))
    columns = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        column = octets[..., byte] >> shift
        if shift + bits > 8:
            column |= octets[..., byte + 1] << (8 - shift)
        columns.append(column & (2**bits - 1))
    return torch.stack(columns, -1).flatten(-2)[..., :count]


def pack_trits(digits: Tensor) -> Tensor:
    """Five base-3 uint8 digits a byte, the first lowest, padded with the digit 0."""
    fives = pad(digits, (0, -digits.shape[-1] % TRITS_PER_BYTE)).unflatten(-1, (-1, TRITS_PER_BYTE))
    packed = torch.zeros_like(fives[..., 0])
    for place in range(TRITS_PER_BYTE):
        packed += fives[..., place] * 3**place
    return packed


def unpack_trits(packed: Tensor, count: int) -> Tensor:
    """The first `count` digits, as uint8."""
    digits = [packed // 3**place % 3 for place in range(TRITS_PER_BYTE)]
    return torch.stack(digits, -1).flatten(-2)[..., :count]
