"""Integer weights, packed or not, as the kernels of `csrc/weight_only_*.cu` take them."""

import torch
from torch import Tensor

from narrowlab.ops.decoding import Coded, Decoder, Product
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.runtime.builder import PlanBuilder


def decoder(b: Matrix) -> Decoder:
    group = 0 if b.ratios is None else b.k // b.ratios.shape[1]
    offset = 0 if b.encoding == "int8" else 2 ** (b.bits - 1) - 1
    return Decoder("packed", b.bits, b.k, True, group, offset, b.encoding == "ternary")


def product(
    plan: PlanBuilder, y: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> Product:
    require(a.is_integer and b.is_integer, "needs int8 operands")
    return Product(y, a.codes, Coded(decoder(b), b.codes, b.ratios, b.scales), bias, None, a.scales)
