"""The format under test, with the small layers and inputs that the checks share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.runner import Skipped, Wrong
from narrowlab.convert.quantize import convert_layer
from narrowlab.formats.base import Format
from narrowlab.formats.custom import Custom
from narrowlab.nn.dense import shape_of

N, K, ROWS = 48, 256, 17
SPREAD = 1.4  # between the errors of two small samples


class Subject:
    """Built-in formats are held to more than a researcher's: to the same bits on every call."""

    def __init__(self, format: Format, device: torch.device, backend: str = "aot_eager") -> None:
        self.format, self.device, self.backend = format, device, backend
        self.is_built_in = not isinstance(format, Custom)
        self.n = N if self.is_built_in else 128  # a whole tile, for a kernel with no edges yet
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
        self,
        n: int | None = None,
        k: int = K,
        dtype: torch.dtype = torch.bfloat16,
        sigma: float = 0.02,
        bias: bool = True,
    ) -> nn.Linear:
        """Its bias is as large as its products, so that leaving it out shows."""
        weight = self.random(n or self.n, k, dtype=dtype, sigma=sigma)
        offsets = self.random(len(weight), dtype=dtype, sigma=sigma * k**0.5)
        return layers.frozen_linear(weight, offsets if bias else None)

    def mlp(self) -> nn.Sequential:
        norm = nn.LayerNorm(K, device=self.device, dtype=torch.bfloat16).requires_grad_(False)
        return nn.Sequential(self.dense(K), norm, self.dense())

    def converted(self, dense: nn.Module) -> Any:
        model = deepcopy(dense)
        for layer in [one for one in model.modules() if isinstance(one, nn.Linear)]:
            if reason := self.format.why_not(self.format.padded(shape_of(layer))):
                raise Skipped(reason)
            convert_layer(layer, self.format)
        return model

    def example(self) -> tuple[Any, Tensor]:
        """A converted layer, and an input for it."""
        return self.converted(self.dense()), self.random(ROWS, K)

    def error(self, dense: nn.Linear, x: Tensor) -> float:
        """Of the converted layer's output, against exact arithmetic."""
        y = self.converted(dense)(x)
        expect(y.dtype == x.dtype, f"the output is {y.dtype}")
        return relative_error(y, deepcopy(dense).float()(x.float()))

    @cached_property
    def tolerance(self) -> float:
        """From the format's error on an ordinary layer."""
        fresh = Subject(self.format, self.device)
        shape = (64, 1024) if self.is_built_in else (self.n, K)
        usual = fresh.error(fresh.dense(*shape, bias=False), fresh.random(64, shape[1]))
        if not usual < 1:
            raise Skipped("it needs the error on an ordinary layer, which is 100% or more")
        return SPREAD * usual if self.is_built_in else 1.5 * usual + layers.KERNEL_TOLERANCE

    def expect_usual(self, actual: Tensor, expected: Tensor) -> None:
        expect_close(actual, expected, self.tolerance)

    def expect_same(self, actual: Tensor, expected: Tensor) -> None:
        """A researcher's kernel may add with atomics, and then not give the same bits twice."""
        expect(actual.shape == expected.shape, f"the result has the shape {tuple(actual.shape)}")
        expect_close(actual, expected, 0 if self.is_built_in else layers.KERNEL_TOLERANCE)

    def require_cuda(self) -> None:
        if self.device.type != "cuda":
            raise Skipped("it needs a CUDA device")


def require(*packages: str) -> None:
    if missing := " ".join(name for name in packages if not find_spec(name)):
        raise Skipped(f"it needs other packages; run pip install {missing}")


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Wrong(complaint)


def expect_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    expect_small(relative_error(actual, expected.to(actual.device)), tolerance)


def expect_small(error: float, tolerance: float) -> None:
    expect(error < float("inf"), "the result holds NaN or infinity")
    expect(error <= tolerance, f"the error is {error:.2%}, and {tolerance:.2%} is allowed")


def expect_refusal(action: Callable[[], object], *words: str) -> None:
    """`action` must raise, with all of `words` in its message."""
    try:
        action()
    except (ValueError, RuntimeError) as error:
        expect(
            all(word in str(error) for word in words), f"the error does not name {words}: {error}"
        )
    else:
        raise Wrong("it was accepted")


def same_state(a: nn.Module, b: nn.Module) -> bool:
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(
        one.dtype == theirs[key].dtype and torch.equal(one.cpu(), theirs[key].cpu())
        for key, one in ours.items()
    )
