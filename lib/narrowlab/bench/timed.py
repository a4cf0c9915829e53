"""What a study's function returns: a call to time, and what it must give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from narrowlab.bench.error import offset_in, relative_error
from narrowlab.bench.executed import Forward
from narrowlab.bench.layers import KERNEL_TOLERANCE, within
from narrowlab.bench.runner import Checked, Wrong
from narrowlab.bench.timing import Copies
from narrowlab.nn.storage import leaves, resident_bytes

FP32_TOLERANCE = 2**-10  # it may run as TF32
FOUND = "found"


@dataclass
class Warm:
    """An argument that every call shares: an input still in the cache, or a buffer to write."""

    value: Any


class Timed:
    """Time `function(*arguments)`, once its output is within `tolerance` of `expect`.

    The error is ‖output − expect‖/‖expect − offset‖, where `offset` is by default the biases and
    residuals that are found in `expect`. With no `expect`, `check` or `checked`, the baseline's
    output is expected. Tensors and modules among `function` and `arguments` are copied, so that
    each call finds them out of the cache. docs/studies.md describes the other options.
    """

    def __init__(
        self,
        function: Any,
        *arguments: Any,
        expect: Any = None,
        tolerance: float | None = None,
        exact: Any = None,
        offset: Any = FOUND,
        metric: str = "rel_error",
        check: Callable[[Any], dict[str, float]] | None = None,
        checked: Checked | None = None,
        impl: str | None = None,
        step: Callable[..., Any] | None = None,
        compiler: Forward | None = None,
        flops: float | dict[int, float] = 0,
        bytes_read: int | None = None,
        bytes_written: int | None = None,
        peak: bool = False,
    ) -> None:
        if not (callable(function) or isinstance(function, Copies)):
            kind = type(function).__name__
            raise TypeError(f"write Timed(function, *arguments), with no call; it got a {kind}")
        self.parts, self.expect, self.tolerance = (function, *arguments), expect, tolerance
        self.exact, self.metric, self.check, self.checked = exact, metric, check, checked
        self.impl, self.step, self.compiler, self.peak = impl, step, compiler, peak
        self.offset = offset
        self.flops, self.bytes_read, self.bytes_written = flops, bytes_read, bytes_written

    def verify(self, output: Any) -> dict[str, float]:
        """The errors of `output`. Raises `Wrong`."""
        metrics = {}
        if self.expect is not None:
            errors = [
                within(a, b, self._tolerance(a), "output", offset)
                for a, b, offset in self._compared(output, self.expect)
            ]
            metrics["kernel_error" if self.exact is not None else self.metric] = max(errors)
        if self.exact is not None:
            metrics[self.metric] = max(starmap(relative_error, self._compared(output, self.exact)))
        return metrics | (self.check(output) if self.check else {})

    def _compared(self, output: Any, expected: Any) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        pairs = _pairs(output, expected)
        if self.offset is FOUND:
            parts = list(held(self.parts))
            return [(a, b, offset_in(b, parts)) for a, b in pairs]
        is_listed = isinstance(self.offset, list | tuple)
        offsets = self.offset if is_listed else [self.offset] * len(pairs)
        if len(offsets) != len(pairs) or not all(isinstance(x, Tensor | None) for x in offsets):
            raise TypeError("offset must be a tensor or None, or a list with one for each output")
        return [(*pair, offset) for pair, offset in zip(pairs, offsets, strict=True)]

    def _tolerance(self, output: Tensor) -> float:
        if self.tolerance is not None:
            return self.tolerance
        if not output.is_floating_point():
            return 0
        return FP32_TOLERANCE if output.element_size() > 2 else KERNEL_TOLERANCE


def _pairs(output: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    ours, theirs = (
        [x for x in tree_leaves(one) if isinstance(x, Tensor)] for one in (output, expected)
    )
    if not (ours and theirs):
        which = "the function must return" if theirs else "expect must be"
        raise TypeError(f"{which} a tensor, or several, so that the output can be checked")
    if (shapes := [tuple(x.shape) for x in ours]) != (wanted := [tuple(x.shape) for x in theirs]):
        raise Wrong(f"its output has shape {str(shapes)[1:-1]}, and not {str(wanted)[1:-1]}")
    return [(a, b.to(a.device)) for a, b in zip(ours, theirs, strict=True)]


def held(value: Any, depth: int = 4) -> Iterator[Tensor | nn.Module]:
    """The tensors and modules that a copy of `value` would copy."""
    if isinstance(value, Tensor | nn.Module):
        yield value
    elif depth and not isinstance(value, FunctionType | ModuleType | type):
        inner = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, Copies | MethodType):
            inner = [value[0] if isinstance(value, Copies) else value.__self__]
        elif isinstance(value, partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, list | tuple | dict):
            inner = list(value.values() if isinstance(value, dict) else value)
        for one in inner:
            yield from held(one, depth - 1)


def held_bytes(value: Any) -> int:
    return sum(
        resident_bytes(one) if isinstance(one, nn.Module) else sum(x.nbytes for x in leaves(one))
        for one in {id(one): one for one in held(value)}.values()
    )
