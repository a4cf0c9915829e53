"""Rotating and quantizing to integers in `csrc/int8_cpu.cpp`."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.ops import native
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.spec import LIMITS, ActivationType

FRACTION_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}


def is_unserved(_: Any, x: Tensor, type: ActivationType, rotation: int) -> bool:
    return type not in ("int8", "int4") or x.dtype not in FRACTION_BITS


def quantize_tokens(instruction_set: str, x: Tensor, type: ActivationType, rotation: int) -> Matrix:
    (m, k), given = x.shape, native.readable(x)
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    sizes = m, k, given.itemsize, FRACTION_BITS[x.dtype], rotation, int(LIMITS[type])
    native.call_int8(instruction_set, "quantize", (given, codes, scales), *sizes)
    return Matrix("int8", k, codes, scales)
