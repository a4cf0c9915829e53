"""The one way from a call to its kernels: find its plan, or check it and make one, and run that.

Checks and choices depend only on a call's options, and on its tensors' shapes, strides, types,
alignment and device. They cost many times a launch, so they are made once for each such signature.
"""

import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from narrowlab.ops import self_check
from narrowlab.ops.arguments import BadArgument, delivered, expect_buffer, refuse_gradient
from narrowlab.ops.tracing import FallbackWarning, traces
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.launcher import IN_PYTHON, has_memory, in_cpp
from narrowlab.runtime.plan import Plan, replaced, tensors_in
from narrowlab.runtime.target import target_of

MOST_PLANS = 2**14  # of a few KB each; beyond them the oldest goes
PROXY = torch._C._TorchDispatchModeKey.PROXY

plans: OrderedDict[Hashable, Plan] = OrderedDict()
launcher = IN_PYTHON
_numbers = itertools.count(1)


def is_recorded() -> bool:
    """Whether `torch.compile`, `jit.trace` or `make_fx` is making a graph. None sees a launch."""
    return is_compiling() or torch._C._is_tracing() or bool(torch._C._get_dispatch_mode(PROXY))


class Entry:
    """`planner(plan, *arguments)` gets stand-ins for the tensors, and returns its results'.

    With a `fake`, which gives empty results, a recorded graph holds the call as the opaque op
    `narrowlab::{name}`, and so runs the same plan. Its schema is the planner's annotations.
    """

    def __init__(
        self,
        name: str,
        planner: Callable[..., Any],
        fake: Callable[..., Any] | None = None,
        refuses_gradient: bool = True,
    ) -> None:
        self.name, self.planner, self.refuses_gradient = name, planner, refuses_gradient
        self.number, signature = next(_numbers), inspect.signature(planner)
        self.signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        if fake:  # `torch.library.custom_op` would add wrappers that cost more than a launch

            def opaque(*arguments: Any) -> Any:
                return self.run(arguments)

            opaque.__signature__, qualified = self.signature, f"narrowlab::{name}"  # type: ignore[attr-defined]
            torch.library.define(qualified, torch.library.infer_schema(opaque, mutates_args=()))
            torch.library.impl(qualified, "default", opaque)
            torch.library.register_fake(qualified, fake)

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        if not is_recorded():
            return self.run(arguments, out)
        if self.refuses_gradient:
            refuse_gradient(self.name, *tensors_in((arguments, out)))
        result = getattr(torch.ops.narrowlab, self.name).default(*arguments)
        for name, buffer, made in _pairs(out, result):
            delivered(made, buffer, name)
        return result if out is None else out

    def run(self, arguments: tuple[Any, ...], out: Any = None) -> Any:
        if not traces:
            result = launcher.repeat(plans, self.number, is_grad_enabled(), arguments, out)
            if result is not None:
                return result
        return self._run_in_python(arguments, out)

    def _run_in_python(self, arguments: tuple[Any, ...], out: Any) -> Any:
        inputs = tensors_in((arguments, out))
        if inputs and inputs[0].is_cuda:
            _launch_from_cpp()
        number = -self.number if traces and traces[-1].reference_only else self.number
        key = launcher.signature(number, is_grad_enabled(), arguments, out)
        plan = plans.get(key) or self._plan(key, inputs, arguments, out)
        if pair := plan.overlap(inputs):
            names = self._names(arguments, out)
            raise BadArgument(f"{names[pair[0]]} must not overlap {names[pair[1]]}")
        try:
            result = launcher.run(plan, slots := inputs.copy())
        except Exception as error:
            if self_check.blame(plan.checks, error):
                return self._run_in_python(arguments, out)
            raise
        if plan.checks:  # which the next call can do without
            self._plan(key, inputs, arguments, out)
        if traces:
            traces[-1].chosen.update(plan.chosen)
            if traces[-1].runs is not None:
                traces[-1].runs.append((plan, slots))
        return result

    def _plan(self, key: Hashable, inputs: list[Tensor], arguments: Any, out: Any) -> Plan:
        device = inputs[0].device if inputs else torch.device("cpu")
        for index, one in enumerate(inputs):
            if one.device != device:
                names = self._names(arguments, out)
                raise BadArgument(
                    f"{names[index]} is on {one.device}, but {names[0]} is on {device}"
                )
        if self.refuses_gradient:
            refuse_gradient(self.name, *inputs)
        builder = PlanBuilder(target_of(device), key is not None or all(map(has_memory, inputs)))
        arguments, out = replaced((arguments, out), Tensor, builder.input)
        result = self.planner(builder, *arguments)
        for name, buffer, made in _pairs(out, result):
            expect_buffer(name, buffer, made)
            builder.write(made, buffer)
        plan = builder.finish(result if out is None else tensors_in(out)[0])
        if key is not None and not plan.checks:
            plans[key] = plan
            if len(plans) > MOST_PLANS:
                plans.popitem(last=False)
        return plan

    def _names(self, arguments: tuple[Any, ...], out: Any) -> list[str]:
        named = {**self.signature.bind(*arguments).arguments, "out": out}
        return [name for name, value in named.items() for _ in tensors_in(value)]


def _pairs(out: Any, result: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each buffer, with its name and what it is to hold. Several come as a named tuple."""
    if out is None:
        return
    made, fields = tensors_in(result), getattr(out, "_fields", None)
    if len(tensors_in(out)) > len(made):
        raise BadArgument(f"out must hold {len(made)} tensors, not {len(tensors_in(out))}")
    if fields:
        yield from zip([f"out.{field}" for field in fields], out, made, strict=False)
    else:
        yield "out", out, made[0]


@cache
def _launch_from_cpp() -> None:
    global launcher
    try:
        launcher = in_cpp()
    except Unavailable as error:
        message = f"each call costs the host more, since the code that launches it {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
