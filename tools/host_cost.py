"""What a small layer's call costs from Python, beside `nn.Linear`'s. Needs a CUDA device."""

import copy
import statistics
import time
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import narrowlab as nl
from narrowlab.runtime import device

FORMATS = ("convrot8", "convrotint4", "w4a16", "w8a16", "codebook4", "w8a8fp8")
WIDTH, CALLS, ROUNDS = 1024, 200, 31


def call_us(layer: nn.Module, inputs: list[Tensor]) -> float:
    """By the wall clock, until the GPU has finished."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for x in inputs:
        layer(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(inputs) * 1e6


def tokens(lengths: Iterable[int]) -> list[Tensor]:
    return [torch.randn(1, m, WIDTH, device="cuda", dtype=torch.bfloat16) for m in lengths]


def repeated(dense: nn.Module, layer: nn.Module, rows: int) -> str:
    """The two take turns."""
    inputs = [tokens([rows])[0][0]] * CALLS
    pairs = [(call_us(dense, inputs), call_us(layer, inputs)) for _ in range(ROUNDS)][1:]
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    return f"{statistics.median(a / b for a, b in pairs):.2f}× ({ours:.1f} against {theirs:.1f} µs)"


def new_lengths(layer: nn.Module, first: int, last: int) -> str:
    """The odd lengths build the kernels, and the even ones are timed, eight at a time."""
    call_us(layer, tokens(range(first, last + 2, 2)))
    groups = [tokens(range(start, start + 16, 2)) for start in range(first + 1, last - 13, 16)]
    return f"{statistics.median(call_us(layer, group) for group in groups):.0f} µs"


@torch.no_grad()
def main() -> None:
    dense = nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    print(f"{device.name(dense.weight.device)}: 1 row | 16 rows | new, to 64 rows | new, to 512")
    # This also leaves cuBLAS with its choice for each length, whichever layer calls it next.
    print("nn.Linear | | |", new_lengths(dense, 1, 64), "|", new_lengths(dense, 65, 512))
    for name in FORMATS:
        layer = nl.quantize(copy.deepcopy(dense), name)
        cells = new_lengths(layer, 1, 64), new_lengths(layer, 65, 512)
        print(name, *[repeated(dense, layer, rows) for rows in (1, 16)], *cells, sep=" | ")


if __name__ == "__main__":
    main()
