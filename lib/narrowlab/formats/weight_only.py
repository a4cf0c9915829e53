"""`w4a16`, `w8a16` and `int4g*`: narrow weights for decoding, with activations left alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Layout, Shape, Slot, Tensors, plan_product
from narrowlab.ops import weight_only
from narrowlab.ops.weight_only import PackedWeight, public
from narrowlab.runtime.builder import PlanBuilder


def packed(tensors: Tensors) -> PackedWeight:
    return PackedWeight(tensors["codes"], tensors["scales"], tensors.get("block_scales"))


@dataclass(frozen=True)
class WeightOnly(Format):
    name: str
    bits: int
    group: int = 0  # of uniform int4; with none, four bits are NVFP4

    @property
    def k_multiple(self) -> int:  # type: ignore[override]
        return self.group or 16

    def layout(self, shape: Shape) -> Layout:
        return {
            key: Slot(*slot) for key, slot in public.layout(self.bits, *shape, self.group).items()
        }

    def quantize(self, weight: Tensor) -> Tensors:
        parts = weight_only.quantize(weight.contiguous(), self.bits, self.group)._asdict()
        return {key: tensor for key, tensor in parts.items() if tensor is not None}

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        return weight_only.dequantize(packed(tensors), torch.float32)

    def plan_linear(
        self, plan: PlanBuilder, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        return weight_only.linear.plan(plan, x, packed(tensors), plan.cast(bias, x.dtype), None)

    def plan_gradient(
        self, plan: PlanBuilder, gradient: Tensor, tensors: Tensors, shape: Shape
    ) -> Tensor:
        weight = weight_only.dequantize.plan(plan, packed(tensors), gradient.dtype)
        return plan_product(plan, gradient, weight)
