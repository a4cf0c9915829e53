"""The format under test, with the small layers and inputs that the checks share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.runner import Skipped, Wrong
from narrowlab.formats.base import Format

N, K, ROWS = 128, 256, 17
SPREAD = 1.5  # between the errors of two small samples


class Subject:
    def __init__(self, format: Format, device: torch.device) -> None:
        self.format, self.device = format, device
        self.restart()

    def restart(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.trying = ""  # the input at hand, which a failure names

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16, sigma: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu")
        return (sigma * values).to(self.device, dtype)

    def dense(
        self, n: int = N, k: int = K, dtype: torch.dtype = torch.bfloat16, sigma: float = 0.02
    ) -> nn.Linear:
        """Its bias is as large as its products, so that leaving it out shows."""
        weight = self.random(n, k, dtype=dtype, sigma=sigma)
        return layers.frozen_linear(weight, self.random(n, dtype=dtype, sigma=sigma * k**0.5))

    def converted(self, dense: nn.Module) -> Any:
        return layers.converted(dense, self.format)

    def example(self) -> tuple[Any, Tensor]:
        """A converted layer, and an input for it."""
        return self.converted(self.dense()), self.random(ROWS, K)

    def error(self, dense: nn.Linear, x: Tensor) -> float:
        """Of the converted layer's output, against exact arithmetic."""
        y = self.converted(dense)(x)
        if y.dtype != x.dtype:
            raise Wrong(f"the output is {y.dtype}")
        return relative_error(y, layers.converted(dense, None).float()(x.float()))

    def tolerance(self) -> float:
        """From the format's error on an ordinary layer."""
        dense = layers.frozen_linear(self.random(N, K, sigma=0.02))
        if not (usual := self.error(dense, self.random(64, K))) < 1:
            raise Skipped("it needs the error on an ordinary layer, which is 100% or more")
        return SPREAD * usual + layers.KERNEL_TOLERANCE

    def require_cuda(self) -> None:
        if self.device.type != "cuda":
            raise Skipped("it needs a CUDA device")


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Wrong(complaint)


def expect_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    expect_small(relative_error(actual, expected), tolerance)


def expect_small(error: float, tolerance: float) -> None:
    expect(error < float("inf"), "the result holds NaN or infinity")
    expect(error <= tolerance, f"the error is {error:.2%}, and {tolerance:.2%} is allowed")


def expect_equal(actual: Tensor, expected: Tensor) -> None:
    """Nearly: a kernel that adds with atomics does not give the same bits twice."""
    expect_close(actual, expected, layers.KERNEL_TOLERANCE)
