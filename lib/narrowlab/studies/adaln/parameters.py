"""The parameters of adaln.ipynb, and the problems that they make."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field

from narrowlab.bench import parameters
from narrowlab.bench.parameters import Positive, parsing
from narrowlab.bench.parameters.common import ParameterError

_SMALL, _LARGE = [(16, 2048), (64, 3072), (256, 3072)], [(2520, 3072), (4096, 3072)]
SHAPES = {  # rows×dim
    "adaln_fp8": _SMALL + _LARGE,
    "layernorm_fp8": _SMALL + _LARGE,
    "adaln_nvfp4": _LARGE,
    "adaln_int8": _LARGE,
    "table_bf16": [(64, 3072), (2520, 3072)],
    "table_nvfp4": [(64, 3072), (2520, 3072)],
    "six_way": [(51, 1536), (2520, 3072), (5070, 3072)],
    "adaln_gemm": [(256, 3072), (4096, 3072)],
    "adaln_qkv": [(4096, 3072)],
}
LAYERS = {"adaln_gemm": 1, "adaln_qkv": 3}  # that follow the producer
CHUNKS = 6


class Problem(NamedTuple):
    producer: str
    rows: int
    dim: int

    @property
    def out_format(self) -> str | None:
        suffix = "int8" if self.producer in LAYERS else self.producer.rpartition("_")[2]
        return {"fp8": "fp8", "nvfp4": "nvfp4", "int8": "rotated_int8"}.get(suffix)


def _producers(value: Any) -> list[str]:
    return list(dict.fromkeys(map(parsing.choice(*SHAPES), parsing.items(value))))


class Parameters(parameters.Parameters):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {"compile": True, "warmup": 1, "iterations": 15},
        "smoke": {"rows": 32, "dim": 256, "compile": False, "warmup": 1, "iterations": 5},
    }

    producers: Annotated[list[str], BeforeValidator(_producers)] = Field(list(SHAPES))
    rows: Annotated[list[int] | None, BeforeValidator(parsing.sizes)] = None
    dim: Positive | None = None

    @property
    def problems(self) -> list[Problem]:
        """Given rows and a given dim replace those of every shape."""
        found = [
            Problem(producer, count, self.dim or dim)
            for producer in self.producers
            for rows, dim in SHAPES[producer]
            for count in self.rows or [rows]
        ]
        return list(dict.fromkeys(found))

    def check_fit(self, memory_bytes: int) -> None:
        """A low estimate: six chunks of input and output, and what the checks hold in fp32."""
        for problem in self.problems:
            if problem.dim % 16 and problem.out_format not in (None, "fp8"):
                nearest = max(16, round(problem.dim / 16) * 16)
                raise ParameterError(
                    f"dim: {problem.producer} needs a multiple of 16; "
                    f"the nearest valid value is {nearest}"
                )
            weights = 16 * problem.dim**2 * LAYERS.get(problem.producer, 0)
            per_row = problem.dim * (100 if problem.producer == "six_way" else 40)
            if (needed := weights + problem.rows * per_row) > memory_bytes:
                most = (memory_bytes - weights) // per_row
                name, hint = ("rows", f"rows={most}") if most > 0 else ("dim", "a smaller dim")
                raise self.too_large(name, needed, memory_bytes, hint)
