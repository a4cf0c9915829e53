"""A whole int8 layer: rotate and quantize x, unpack the weight if it is packed, and multiply."""

from functools import partial
from typing import Any

from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.int8_linear import cuda, reference
from narrowlab.runtime.device import AMPERE, lacks

__all__ = ["int8_linear"]


def _why_not(is_gemv: bool, *arguments: Any) -> str | None:
    if arguments[3].data_ptr() % 16:
        return "needs codes aligned to 16 bytes"
    return cuda.why_not(cuda.problem_of(*arguments), is_gemv)


def _why_not_steps(x: Tensor, *_: Any) -> str | None:
    return lacks(x.device, AMPERE)


int8_linear = Op(
    "int8_linear",
    reference.int8_linear,
    Impl("gemv", f"{__name__}.cuda:with_gemv", partial(_why_not, True)),
    Impl("wgmma", f"{__name__}.cuda:with_wgmma", partial(_why_not, False)),
    Impl("steps", f"{__name__}.steps:int8_linear", _why_not_steps),
    arithmetic=True,
)
