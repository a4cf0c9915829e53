"""An op is a reference plus named implementations, and its choice among them is never hidden."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.ops import self_check
from narrowlab.ops.entry import Entry
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.tracing import FallbackWarning, trace, traces
from narrowlab.runtime import nvrtc
from narrowlab.runtime.binaries import BuildFailed, Unavailable
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import AMPERE
from narrowlab.runtime.plan import Launch, replaced, tensors_in
from narrowlab.runtime.target import Target

__all__ = [
    "FallbackWarning",
    "Impl",
    "NotApplicable",
    "Op",
    "expect_impl",
    "in_triton",
    "require",
    "trace",
]

CPU_RUNS = "the CPU runs PyTorch references, since the native"


class NotApplicable(ValueError):
    """The implementation that was asked for by name cannot take these arguments."""

    reason = ""  # which follows "the kernel"


class Impl(NamedTuple):
    """`planner(plan, out, *arguments)` adds the steps that fill `out`, or raises `Unavailable`."""

    name: str
    planner: Callable[..., Any]
    skips: Callable[..., bool] | None = None  # given the target first: should `auto` pass it by?
    emulated: bool = False
    device: str = "cuda"  # or "cpu"; a reference has none


def require(condition: object, reason: str) -> None:
    """How an implementation says why it does not apply. The `reason` follows "the kernel"."""
    if not condition:
        raise Unavailable(reason)


def in_triton(name: str) -> Callable[..., Any]:
    """The planner "module:function", imported at first use since Triton is not everywhere."""

    @cache
    def imported() -> Any:
        try:
            return resolve_name(name)
        except ImportError as error:
            raise Unavailable(f"needs Triton ({error})") from None

    return lambda *arguments: imported()(*arguments)


class Op:
    """Takes arguments that have been checked. `impls` come fastest first.

    `outputs(plan, *arguments)` gives empty results. `sample(*arguments)` cuts real arguments down
    to those of the results' first corner.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        outputs: Callable[..., Any],
        *impls: Impl,
        sample: Callable[..., tuple[Any, ...]] = self_check.first_rows,
        arithmetic: bool = False,  # it stands for low-precision sums, which its reference emulates
    ) -> None:
        self.name, self.reference, self.outputs = name, reference, outputs
        self.sample = sample
        last = Impl("reference", self._plan_reference, emulated=arithmetic, device="")
        self.impls = {impl.name: impl for impl in (*impls, last)}
        self._entry = Entry(name, self._plan_alone, refuses_gradient=False)

    def __call__(self, *arguments: Any, impl: str = "auto", out: Any = None) -> Any:
        return self._entry.run((arguments, impl), out)

    def plan(self, plan: PlanBuilder, *arguments: Any, impl: str = "auto", out: Any = None) -> Any:
        """Add the steps of the fastest implementation that applies, and return the results."""
        if impl != "auto":
            expect_impl(self.name, impl, *self.impls)
        out = self.outputs(plan, *arguments) if out is None else out
        target, reason = plan.target, None
        if not _first(out).numel():
            return out
        if impl != "auto":
            if reason := self._attempt(plan, self.impls[impl], out, arguments):
                error = NotApplicable(f"{self.name}'s impl {impl!r} {reason}")
                error.reason = reason
                raise error
            return out
        if plan.has_memory and not (traces and traces[-1].reference_only):
            for one in self.impls.values():
                if one.device != target.kind or (one.skips and one.skips(target, *arguments)):
                    continue
                if not (reason := self._attempt(plan, one, out, arguments)):
                    return out
        if reason:  # the CPU's ops share their kernel, and so one warning
            runs = f"{self.name} runs its PyTorch reference, since the"
            _warn_once(f"{CPU_RUNS if target.kind == 'cpu' else runs} kernel {reason}")
        self._attempt(plan, self.impls["reference"], out, arguments)
        return out

    def expected(self, *arguments: Any) -> Any:
        """The first corner of the reference's results."""
        return self.reference(*replaced(self.sample(*arguments), Tensor, Tensor.contiguous))

    def _attempt(self, plan: PlanBuilder, impl: Impl, out: Any, arguments: Any) -> str | None:
        """Why `impl` does not apply, if it does not. Then the plan is left as it was."""
        target, before = plan.target, plan.mark()
        if impl.device and (reason := _why_none(impl.device, target, plan.has_memory)):
            return reason
        try:
            impl.planner(plan, out, *arguments)
            if impl.device == "cuda" and target.capability not in self_check.TESTED_CAPABILITIES:
                self._plan_check(plan, impl, before[0], out, arguments)
        except Unavailable as error:
            plan.rewind(before)
            if isinstance(error, BuildFailed):
                _warn_once(f"{self.name}'s impl {impl.name!r} is off: it {error}")
            return str(error)
        plan.chosen[self.name] = impl
        return None

    def _plan_check(self, plan: PlanBuilder, impl: Impl, start: int, out: Any, given: Any) -> None:
        parts: list[Any] = [step.kernel for step, _ in plan.steps[start:] if type(step) is Launch]
        variant = plan.target, *(parts or [one.dtype for one in tensors_in((out, given))])
        check = self_check.Check(f"{self.name}'s impl {impl.name!r}", variant)
        if fault := self_check.faults.get(check):
            raise Unavailable(fault)
        if check not in self_check.faults:
            plan.checks.append(check)
            plan.call(partial(self._check, check), out, *given)

    def _check(self, check: self_check.Check, out: Any, *arguments: Any) -> None:
        """It waits for another call if this one is captured, or already holds NaN or infinity."""
        if _first(out).is_cuda and torch.cuda.is_current_stream_capturing():
            return
        expected = self.expected(*arguments)
        if all(one.isfinite().all() for one in tensors_in(expected)):
            self_check.compare(out, expected)
            self_check.faults[check] = None

    def _plan_reference(self, plan: PlanBuilder, out: Any, *arguments: Any) -> None:
        plan.call(self.reference, *plan.dense(arguments), into=out)

    def _plan_alone(self, plan: PlanBuilder, arguments: tuple[Any, ...], impl: str) -> Any:
        return self.plan(plan, *arguments, impl=impl)


@cache
def _why_none(device: str, target: Target, has_memory: bool) -> str | None:
    """Why no kernel for that kind of `device` can run."""
    if not has_memory:
        return "needs plain tensors"
    if device == "cpu":
        return None if target.kind == "cpu" else "needs tensors on the CPU"
    return target.lacks(AMPERE) or nvrtc.why_unavailable()


def _first(out: Any) -> Tensor:
    return out.codes if type(out) is Matrix else out[0] if type(out) is list else out


def expect_impl(op: str, impl: str, *names: str) -> None:
    if impl != "auto" and impl not in names:
        raise ValueError(f"{op} has no impl {impl!r}; it has {', '.join(names)}")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
