"""Launching `csrc/shuffle.cu`, which is compiled for each width."""

import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.numerics import lloyd_max, sylvester
from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.shuffle.reference import ACTIVATION_BITS
from narrowlab.runtime.device import multiprocessors, shared_bytes
from narrowlab.runtime.launch import Kernel, address, aligned

# `Arguments` in shuffle.cu: what changes from call to call, and the rest.
CALL, CONSTANTS = struct.Struct("5Pi"), struct.Struct("2f15I16b")
MOST_THREADS, REGISTERS, REGISTERS_A_THREAD = 1024, 2**16, 80
RESERVED_BYTES = 1024  # of shared memory, for each block


class Plan(NamedTuple):
    defines: dict[str, int | str]
    threads: int
    shared_bytes: int


def plan(k: int, dtype: torch.dtype, quantizes: bool, room: int) -> Plan:
    """`room` is the shared memory that a block could have. Chosen on an H100."""
    block = sylvester.block_size(k)
    held = min(block, 32)
    threads, gaps = 32 * ceil_div(k // held, 32), k // held * (5 if 4 <= block // held < 32 else 4)
    needed = k * dtype.itemsize + 4 * (k + gaps)
    by_registers = REGISTERS // (threads * REGISTERS_A_THREAD)
    defines: dict[str, int | str] = {
        "K": k,
        "BLOCK": block,
        "INPUT": str(dtype).removeprefix("torch."),
        "BF16": int(dtype != torch.float16),
        "QUANTIZE": int(quantizes),
        "HELD": held,
        "RESIDENT": max(1, min(room // (needed + RESERVED_BYTES), by_registers, 16)),
    }
    return Plan(defines, threads, needed)


def why_not_width(k: int, dtype: torch.dtype, device: torch.device) -> str | None:
    if k % 16:
        return "needs K divisible by 16"
    _, threads, needed = plan(k, dtype, False, 0)
    if threads > MOST_THREADS or needed > shared_bytes(device):
        return f"cannot fit a token of {k} values in one thread block"
    return None


def constants(k: int, quantizes: bool) -> bytes:
    gain, book = sylvester.block_size(k) ** -0.5, lloyd_max.codebook(ACTIVATION_BITS, k)
    span = 2.2 * book.boundaries[-1]  # of the line, which gives each boundary a cell of its own
    positions = [int((boundary / span + 0.5) * 31 * 2**16) for boundary in book.boundaries]
    return CONSTANTS.pack(gain / span if quantizes else gain, book.step, *positions, *book.levels)


@cache
def _kernel(
    k: int, dtype: torch.dtype, quantizes: bool, device: torch.device
) -> tuple[Kernel, int, bytes]:
    """With it, the most blocks that are resident at once, and its constant arguments."""
    defines, threads, needed = plan(k, dtype, quantizes, shared_bytes(device))
    kernel = Kernel("shuffle", defines, device, threads, overlaps=True, shared_bytes=needed)
    return kernel, int(defines["RESIDENT"]) * multiprocessors(device), constants(k, quantizes)


def _launch(x: Tensor, *rest: Tensor | None) -> None:
    """After `x` come the permutation, the signs, the output, and its scales if it has any."""
    (m, k), x = x.shape, aligned(x)
    kernel, blocks, fixed = _kernel(k, x.dtype, rest[-1] is not None, x.device)
    kernel.launch(min(m, blocks), 1, CALL.pack(x.data_ptr(), *map(address, rest), m) + fixed)


def rotate(x: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _launch(x, permutation, signs, y, None)
    return y


def quantize(x: Tensor, permutation: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    _launch(x, permutation, signs, codes, scales)
    return codes, scales
