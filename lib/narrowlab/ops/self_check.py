"""On a kind of GPU that our kernels have not been run on, each proves itself at first use."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.ops.tracing import FallbackWarning
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.plan import replaced, tensors_in

TESTED_CAPABILITIES = {HOPPER}
TOLERANCE = 0.02
ROWS = 128  # that are compared, which is one band of swizzled scales


class Check(NamedTuple):
    subject: str
    variant: tuple[Any, ...]  # the target, and the kernels or else the types


faults: dict[Check, str | None] = {}  # of the checks that have been made


def first_rows(*arguments: Any) -> tuple[Any, ...]:
    return replaced(arguments, Tensor, lambda one: one[:ROWS])


def compare(actual: Any, expected: Any) -> None:
    """Raise unless each expected tensor is close to the first corner of its actual one."""
    for whole, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        found = whole[tuple(map(slice, wanted.shape))]
        if wanted.is_floating_point():  # of a few sums, chance can leave all close to zero
            miss, size = (found.double() - wanted).norm(), wanted.double().norm()
            agrees = bool(miss <= TOLERANCE * size) or (wanted.ndim > 1 and wanted.numel() < 8)
        else:  # codes: the order of a sum may move a few, and E4M3 has a second zero
            differ = (found != wanted) & ((found | wanted) != 128 * (found.dtype == torch.uint8))
            agrees = int(differ.sum()) <= TOLERANCE * wanted.numel() + 1
        if not agrees:
            raise ArithmeticError("it disagreed with the reference")


def blame(checks: Iterable[Check], error: Exception) -> bool:
    """Switch off the implementation that was being checked when `error` came, if one was."""
    check = next((one for one in checks if one not in faults), None)
    if check is None or isinstance(error, torch.OutOfMemoryError):
        return False
    faults[check] = fault = f"failed its self-check ({error})"
    warnings.warn(f"{check.subject} is off: it {fault}", FallbackWarning, stacklevel=1)
    return True
