"""Launching `csrc/int8_unpack.cu`."""

import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.decode.reference import TERNARY
from narrowlab.runtime.launch import Kernel, address

ARGUMENTS = struct.Struct("3P2I")
RUN = 16
THREADS, DEPTH = 256, 4


class Packing(NamedTuple):
    bits: int  # or TERNARY
    is_plain: bool  # int8 as it is
    groups: int  # of a row, each with a ratio


def packing_of(codes: Tensor, ratios: Tensor | None, bits: int) -> Packing:
    return Packing(bits, codes.dtype == torch.int8, 0 if ratios is None else ratios.shape[1])


def packing_defines(k: int, packing: Packing) -> dict[str, int | str]:
    """For packed_ints.cuh."""
    bits, is_plain, groups = packing
    width = 2 if bits == TERNARY else bits
    return {
        "K": k,
        "BITS": width,
        "OFFSET": 0 if is_plain else 2 ** (width - 1) - 1,
        "TERNARY": int(bits == TERNARY),
        "GROUP": groups and k // groups,
    }


def defines(k: int, packing: Packing) -> dict[str, int | str]:
    return packing_defines(k, packing) | {"BF16": 1, "THREADS": THREADS, "DEPTH": DEPTH}


@cache
def _kernel(device: torch.device, k: int, packing: Packing) -> Kernel:
    return Kernel("int8_unpack", defines(k, packing), device, THREADS, overlaps=True)


class Launch:
    """All of a launch but the addresses.

    `is_beside` promises that the kernel before it is our quantizer, which shares no memory with it.
    """

    def __init__(
        self, n: int, k: int, device: torch.device, packing: Packing, is_beside: bool = False
    ) -> None:
        self.kernel, self.rest = _kernel(device, k, packing), (n * k // RUN, is_beside)
        self.blocks = ceil_div(n * k // RUN, THREADS * DEPTH)

    def __call__(self, packed: int, ratios: int, out: int) -> None:
        self.kernel.launch(self.blocks, 1, ARGUMENTS.pack(packed, ratios, out, *self.rest))


def _unpack(packed: Tensor, ratios: Tensor | None, bits: int, k: int) -> Tensor:
    n, device = packed.shape[0], packed.device
    codes = torch.empty(n, k, dtype=torch.int8, device=device)
    Launch(n, k, device, packing_of(packed, ratios, bits))(*map(address, (packed, ratios, codes)))
    return codes


def unpack_ints(packed: Tensor, ratios: Tensor | None, bits: int) -> Tensor:
    return _unpack(packed, ratios, bits, packed.shape[1] * 8 // bits)


def unpack_trits(packed: Tensor, ratios: Tensor, k: int) -> Tensor:
    return _unpack(packed, ratios, TERNARY, k)
