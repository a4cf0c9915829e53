"""The parameters of ffn.ipynb, and the problems that they make."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field

from narrowlab.bench import parameters
from narrowlab.bench.parameters import Flag, parsing
from narrowlab.ops.weight_only.reference import ACTIVATIONS, GATED

Widths = tuple[int, ...]  # K, N for a linear layer; K, H, N for an FFN

SETS: dict[str, tuple[list[Widths], list[int]]] = {  # each with its values of M
    "llm": ([(4096, 11008, 4096)], [1, 2, 3, 4]),
    "vla": ([(1024, 4096, 1024)], [1, 2, 4]),
    "vision": ([(1536, 6144, 1536)], [1, 2, 4]),
    "linears": ([(4096, 4096), (4096, 11008), (1024, 4096), (1536, 6144)], [1, 2]),
    "smoke": ([(256, 512, 256), (512, 512)], [1]),
}
DEFAULT_M = [1, 4]


class Problem(NamedTuple):
    widths: Widths
    op: str  # an activation, or "linear"
    m: int

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """(N, K) of each weight."""
        k, first, *last = self.widths
        return [(first * (2 if self.op in GATED else 1), k), *((n, first) for n in last)]


def _each(parse: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: list(dict.fromkeys(map(parse, parsing.items(value)))))


def _shapes(value: Any) -> list[str | Widths]:
    shapes = parsing.shapes(value, SETS, "K×H×N")
    for width in (width for shape in shapes if not isinstance(shape, str) for width in shape[:-1]):
        if width % 16:
            nearest = max(16, round(width / 16) * 16)
            raise ValueError(
                f"{width} is not a multiple of 16; the nearest valid value is {nearest}"
            )
    return shapes


_bits = parsing.choice("4", "8", w4="4", w8="8", w4a16="4", w8a16="8")


class Parameters(parameters.Parameters):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {"shapes": "llm vla vision linears", "compile": True, "warmup": 1, "iterations": 9},
        "smoke": {
            "shapes": "smoke",
            "activations": "swiglu gelu",
            "compile": False,
            "warmup": 1,
            "iterations": 5,
        },
    }

    shapes: Annotated[list[str | Widths], BeforeValidator(_shapes)]
    M: Annotated[list[int] | None, BeforeValidator(parsing.sizes)] = None
    bits: Annotated[list[int], _each(lambda value: int(_bits(value)))] = Field([4, 8])
    activations: Annotated[list[str], _each(parsing.choice(*ACTIVATIONS))] = Field(
        list(ACTIVATIONS)
    )
    peers: Flag = True
    thorough: Flag = False
    strict: Flag = False

    @property
    def problems(self) -> list[Problem]:
        sets = [SETS[one] if isinstance(one, str) else ([one], DEFAULT_M) for one in self.shapes]
        found = [
            Problem(widths, op, m)
            for listed, default_m in sets
            for widths in listed
            for op in (self.activations if len(widths) == 3 else ["linear"])
            for m in self.M or default_m
        ]
        return list(dict.fromkeys(found))

    def check_fit(self, memory_bytes: int) -> None:
        """A low estimate: each weight dense, decoded to fp32, and in the contenders' formats."""
        for problem in self.problems:
            weights = 12 * sum(n * k for n, k in problem.matrices)
            per_token = 8 * sum(n + k for n, k in problem.matrices)
            if (needed := weights + problem.m * per_token) > memory_bytes:
                most = (memory_bytes - weights) // per_token
                name, hint = ("M", f"M={most}") if most > 0 else ("shapes", "a smaller shape")
                raise self.too_large(name, needed, memory_bytes, hint)
