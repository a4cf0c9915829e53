"""Launching `csrc/modulation.cu`."""

import struct
from functools import lru_cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.runtime.launch import Kernel, aligned, type_name

ARGUMENTS = struct.Struct("3PQ")
DEPTH = 1
MOST_THREADS = 512


def defines(
    chunks: int, d: int, parameters: torch.dtype, table: torch.dtype, out: torch.dtype
) -> dict[str, int | str]:
    pieces = ceil_div(d, 8 * DEPTH * MOST_THREADS)
    return {
        "D": d,
        "CHUNKS": chunks,
        "THREADS": 32 * ceil_div(d, 256 * DEPTH * pieces),
        "DEPTH": DEPTH,
        "BF16": int(out == torch.bfloat16),
        "PARAMETERS_TYPE": type_name(parameters),
        "TABLE_TYPE": type_name(table),
    }


@lru_cache(maxsize=256)
def _kernel(device: torch.device, shape: torch.Size, *dtypes: torch.dtype) -> tuple[Kernel, int]:
    """And the number of blocks for each row of a chunk."""
    chosen = defines(shape[0], shape[1], *dtypes)
    threads = int(chosen["THREADS"])
    kernel = Kernel("modulation", chosen, device, threads, overlaps=True)
    return kernel, ceil_div(shape[1], 8 * DEPTH * threads)


def add_table(parameters: Tensor, table: Tensor, out: Tensor) -> Tensor:
    parameters, table, shape = aligned(parameters), aligned(table), table.shape
    target = torch.empty_like(out) if out.data_ptr() % 16 else out
    kernel, pieces = _kernel(out.device, shape, parameters.dtype, table.dtype, out.dtype)
    lines = out.numel() // shape[1]
    pointers = parameters.data_ptr(), table.data_ptr(), target.data_ptr()
    kernel.launch(lines * pieces, 1, ARGUMENTS.pack(*pointers, lines // shape[0]))
    return out if target is out else out.copy_(target)
