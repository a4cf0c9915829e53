"""Named sets of shapes, which every notebook takes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

Widths = tuple[int, ...]  # K, N for a linear layer; K, H, N for a feed-forward block
Shapes = Sequence[str | tuple[int, ...]]


class Layer(NamedTuple):
    M: int
    K: int
    N: int


LAYERS = {
    "dit": [(4096, 3072, 3072), (4096, 3072, 12288), (4096, 12288, 3072), (1024, 3072, 12288)],
    "zimage": [(4128, 3840, 3840), (4128, 3840, 10240), (4128, 10240, 3840)],
    "cpu": [(1, 3072, 3072), (16, 3072, 3072), (512, 3072, 3072)],
    "smoke": [(64, 256, 256), (64, 256, 512)],  # small, since bf16 is very slow on an AVX2 CPU
}
DECODING: dict[str, tuple[list[Widths], list[int]]] = {  # each with its values of M
    "llm": ([(4096, 11008, 4096)], [1, 2, 3, 4]),
    "vla": ([(1024, 4096, 1024)], [1, 2, 4]),
    "vision": ([(1536, 6144, 1536)], [1, 2, 4]),
    "linears": ([(4096, 4096), (4096, 11008), (1024, 4096), (1536, 6144)], [1, 2]),
    "batch": ([(4096, 14336), (14336, 4096), (4096, 4096)], [1, 16, 32, 64, 128, 256, 512, 4096]),
    "smoke": ([(256, 512, 256), (512, 512)], [1]),
}
NAMES = list(LAYERS | DECODING)
FEW_TOKENS = [1, 4]


def layers(shapes: Shapes, rows: list[int] | None = None, default_rows: int = 4096) -> list[Layer]:
    """From sets, K×N pairs and M×K×N triples. A block gives its two layers; `rows` replaces M."""
    listed: list[tuple[int, ...]] = []
    for shape in shapes:
        if not isinstance(shape, str):
            listed.append(shape if len(shape) == 3 else (default_rows, *shape))
        elif shape in LAYERS:
            listed += LAYERS[shape]
        else:
            blocks, counts = DECODING[shape]
            listed += [(m, *pair) for one in blocks for pair in pairwise(one) for m in counts]
    return list(dict.fromkeys(Layer(m, k, n) for own, k, n in listed for m in rows or [own]))


def decoding(shapes: Shapes) -> list[tuple[Widths, list[int]]]:
    """From sets, K×N pairs and K×H×N triples: each layer or block, with a few tokens."""
    found: list[tuple[Widths, list[int]]] = []
    for shape in shapes:
        if not isinstance(shape, str):
            found.append((shape, FEW_TOKENS))
        elif shape in DECODING:
            found += [(widths, DECODING[shape][1]) for widths in DECODING[shape][0]]
        else:
            found += [(layer[1:], FEW_TOKENS) for layer in LAYERS[shape]]
    return found
