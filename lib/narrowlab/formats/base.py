"""What a format is."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.ops.matrix import Matrix
from narrowlab.runtime.builder import PlanBuilder

Tensors = dict[str, Tensor]
Shape = tuple[int, int]  # of a weight: (N, K)


class Slot(NamedTuple):
    """The shape and dtype of one stored tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


Layout = dict[str, Slot]


class Format(ABC):
    """How a weight is stored, and how to multiply by it."""

    name: str
    k_multiple = 1  # a layer pads its weight and its inputs to this

    @property
    def handle(self) -> str:
        """Stands for this format inside a compiled graph, which cannot hold objects."""
        return self.name

    @property
    def prefix(self) -> str:
        """Goes before each tensor's key to name the layer's buffer."""
        return "weight_"

    @property
    def operand_bits(self) -> int:
        """The width of the narrowest tensor cores that could compute the product."""
        return 16

    @property
    def gradient_bits(self) -> int:
        """The same for the input gradient."""
        return 16

    def why_not(self, shape: Shape) -> str | None:
        """Why a weight of this shape, after any padding, cannot be stored, if it cannot."""
        if shape[1] % self.k_multiple:
            return f"{self.name} needs K divisible by {self.k_multiple}, got {shape[1]}"
        return None

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why no layer can run in the format there, if none can."""
        return None

    def padded(self, shape: Shape) -> Shape:
        """The shape in which a layer stores a weight of this one."""
        return shape[0], shape[1] + -shape[1] % self.k_multiple

    def held_shape(self, tensors: Tensors, shape: Shape) -> Shape:
        """The same for tensors that exist, which may come from another program's file."""
        return self.padded(shape)

    def why_damaged(self, tensors: Tensors) -> str | None:
        """What is wrong with tensors from a file that have the right `layout`, if anything."""
        return None

    def layout(self, shape: Shape) -> Layout | None:
        """What `quantize` returns for this shape, where that is known beforehand."""
        return None

    def extras(self, shape: Shape) -> Layout:
        """What a layer from another library's file may hold beyond `layout`."""
        return {}

    @abstractmethod
    def quantize(self, weight: Tensor) -> Tensors: ...

    @abstractmethod
    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        """The (N, K) weight in its original basis."""

    def linear(self, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape) -> Tensor:
        """x·Wᵀ + bias for (M, K) `x`, in its dtype."""
        weight = self.dequantize(tensors, shape).to(x.dtype)
        return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def plan_linear(
        self, plan: PlanBuilder, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        """The steps of `linear`. A format with kernels has ops plan them instead."""
        y = plan.empty((x.shape[0], shape[0]), x.dtype)
        return plan.call(self.linear, plan.dense(x), tensors, bias, shape, into=y)

    def input_format(self, tensors: Tensors, shape: Shape) -> str | None:
        """The format of the `Activations` that `plan_multiply` takes, if it takes any."""
        return None

    def plan_multiply(
        self,
        plan: PlanBuilder,
        x: Matrix,
        tensors: Tensors,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """The same for an input that is already in `input_format`."""
        raise NotImplementedError(f"{self.name} takes only floats")

    def plan_gradient(
        self, plan: PlanBuilder, gradient: Tensor, tensors: Tensors, shape: Shape
    ) -> Tensor:
        """The (M, N) `gradient` times W: quantizing activations counts as the identity."""
        weight = plan.empty(shape, gradient.dtype)
        plan.call(
            lambda stored: self.dequantize(stored, shape).to(weight.dtype), tensors, into=weight
        )
        return plan_product(plan, gradient, weight)


def plan_product(plan: PlanBuilder, x: Tensor, weight: Tensor) -> Tensor:
    return plan.call(torch.mm, x, weight, into=plan.empty((x.shape[0], weight.shape[1]), x.dtype))


class Bfloat16(Format):
    """The baseline. Layers that are already 16-bit are left as they are."""

    name = "bf16"

    def layout(self, shape: Shape) -> Layout:
        return {"values": Slot(shape, torch.bfloat16)}

    def quantize(self, weight: Tensor) -> Tensors:
        return {"values": weight.to(torch.bfloat16, copy=True)}

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        return tensors["values"]
