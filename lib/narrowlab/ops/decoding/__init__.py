"""One family of kernels multiplies by every narrow weight, and a format gives only its decoder.

`streamed` serves a few tokens and `tiled` the rest. The ops `weight_only`, `codebook` and
`scaled_gemm` each describe their arguments as a `Product`, and offer both as implementations.
With a `Routing`, `experts` does so for a stack of weights.
"""

from collections.abc import Callable
from typing import Any

from narrowlab.ops.decoding.product import Chain, Coded, Decoder, Product, Routing, launch
from narrowlab.ops.decoding.streamed import streamed
from narrowlab.ops.decoding.tiled import tiled
from narrowlab.runtime.builder import PlanBuilder

__all__ = [
    "MANY",
    "Chain",
    "Coded",
    "Decoder",
    "Product",
    "Routing",
    "few",
    "launch",
    "planner",
    "streamed",
    "tiled",
]

MANY = 512  # beyond these tokens, an op may decode its whole weight first


def few(weights: int, is_cheap: bool) -> int:
    """The tokens that are best streamed, on an H200.

    Each warp of `streamed` loads them itself. That `is_cheap` beside 8-bit weights or for int8
    tokens, where a thread's run of them is one sector. `tiled` takes 2 µs longer to start.
    """
    return 16 if is_cheap or weights <= 2**24 else 8


def planner(kernel: Callable[..., None], product: Callable[..., Product]) -> Callable[..., None]:
    """For an `Impl`. `product(plan, out, *arguments)` describes the op's arguments."""

    def plan_kernel(plan: PlanBuilder, *arguments: Any) -> None:
        kernel(plan, product(plan, *arguments))

    return plan_kernel
