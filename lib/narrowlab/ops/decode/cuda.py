"""Launching `csrc/int8_unpack.cu`."""

import struct
from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.decode.reference import TERNARY
from narrowlab.runtime.launch import Kernel, address

ARGUMENTS = struct.Struct("3PI4x")
RUN = 16
THREADS, DEPTH = 256, 4  # chosen on an H100


def packing_defines(k: int, bits: int, is_signed: bool, groups: int) -> dict[str, int | str]:
    """For packed_ints.cuh."""
    width = 2 if bits == TERNARY else bits
    return {
        "BF16": 1,
        "K": k,
        "BITS": width,
        "OFFSET": 0 if is_signed else 2 ** (width - 1) - 1,
        "TERNARY": int(bits == TERNARY),
        "GROUP": groups and k // groups,
    }


@cache
def _kernel(device: torch.device, k: int, bits: int, groups: int) -> Kernel:
    defines = packing_defines(k, bits, False, groups) | {"THREADS": THREADS, "DEPTH": DEPTH}
    return Kernel("int8_unpack", defines, device, THREADS, overlaps=True)


def _unpack(packed: Tensor, ratios: Tensor | None, bits: int, k: int) -> Tensor:
    n, device = packed.shape[0], packed.device
    codes, runs = torch.empty(n, k, dtype=torch.int8, device=device), n * k // RUN
    kernel = _kernel(device, k, bits, 0 if ratios is None else ratios.shape[1])
    arguments = ARGUMENTS.pack(packed.data_ptr(), address(ratios), codes.data_ptr(), runs)
    kernel.launch(ceil_div(runs, THREADS * DEPTH), 1, arguments)
    return codes


def unpack_ints(packed: Tensor, ratios: Tensor | None, bits: int) -> Tensor:
    return _unpack(packed, ratios, bits, packed.shape[1] * 8 // bits)


def unpack_trits(packed: Tensor, ratios: Tensor, k: int) -> Tensor:
    return _unpack(packed, ratios, TERNARY, k)
