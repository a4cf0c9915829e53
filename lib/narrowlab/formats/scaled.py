"""Our formats: a rotation, a codec for the weight, and a type for the activations."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.formats.base import Format, Layout, Shape, Slot, Tensors
from narrowlab.formats.codecs import Codec
from narrowlab.numerics import hadamard
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import ActivationType, quantize_tokens
from narrowlab.ops.quantize.activations import format_name
from narrowlab.ops.scaled_gemm import scaled_gemm
from narrowlab.ops.scaled_gemm.decode import dequantize, unpacked
from narrowlab.ops.scaled_gemm.gradient import float_gradient, int8_gradient
from narrowlab.runtime.builder import PlanBuilder


@dataclass(frozen=True)
class Scaled(Format):
    name: str
    codec: Codec
    activations: ActivationType | None  # None leaves them unquantized
    rotation: int | None = None  # the block size; None takes the largest that divides K
    k_multiple: int = 16
    int8_backward: bool = False

    @property
    def prefix(self) -> str:
        # Rotated and unrotated codes look alike, so a state dict must not let them mix.
        return "weight_" if self.rotation == 1 else "rotated_"

    @property
    def operand_bits(self) -> int:
        return {None: 16, "nvfp4": 4}.get(self.activations, 8)

    @property
    def gradient_bits(self) -> int:
        return 8 if self.int8_backward else 16

    def variant(self, option: str) -> "Scaled":
        """This format with one option changed, as in `rotation=64` or `activations=none`."""
        name, (key, _, value) = f"{self.name}+{option}", option.partition("=")
        if key == "rotation" and value in map(str, hadamard.BLOCK_SIZES):
            return replace(self, name=name, rotation=int(value), k_multiple=max(16, int(value)))
        if option == "activations=none":
            return replace(self, name=name, activations=None)
        if option == "activations=int8" and self.activations == "int4":
            return replace(self, name=name, activations="int8")
        if option == "backward=int8" and self.codec.is_integer:
            return replace(self, name=name, int8_backward=True)
        raise ValueError(f"format {self.name!r} has no option {option!r}")

    def block_size(self, k: int) -> int:
        return self.rotation or hadamard.block_size(k)

    def held_shape(self, tensors: Tensors, shape: Shape) -> Shape:
        """ComfyUI's unrotated bytes can have any K, if slowly."""
        shapes = self.layout(shape)["codes"].shape, getattr(tensors.get("codes"), "shape", None)
        return shape if self.rotation == 1 and shapes == (shape, shape) else self.padded(shape)

    def extras(self, shape: Shape) -> Layout:
        """What a layer from a ComfyUI file may hold beyond `layout`.

        `gains` multiply the input first. `input_scale` is only kept, to be written back.
        """
        return {"gains": Slot(shape[1:], torch.float32), "input_scale": Slot((), torch.float32)}

    def layout(self, shape: Shape) -> Layout:
        return self.codec.layout(shape)

    def quantize(self, weight: Tensor) -> Tensors:
        block = self.block_size(weight.shape[1])
        return self.codec.encode(hadamard.rotate(weight.float().contiguous(), block))

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        rotated = dequantize(self.codec.matrix(tensors, shape[1]), torch.float32)
        weight = hadamard.rotate(rotated, self.block_size(shape[1]))
        return weight.mul_(tensors["gains"]) if "gains" in tensors else weight

    def plan_linear(
        self, plan: PlanBuilder, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        x, block = _with_gains(plan, x, tensors), self.block_size(shape[1])
        if self.activations:
            tokens = quantize_tokens.plan(plan, x, self.activations, block)
            return self.plan_multiply(plan, tokens, tensors, bias, x.dtype)
        weight = dequantize.plan(plan, self.codec.matrix(tensors, shape[1]), x.dtype)
        y = plan.empty((x.shape[0], shape[0]), x.dtype)
        return plan.call(_rotated_linear, x, block, weight, plan.cast(bias, x.dtype), into=y)

    def input_format(self, tensors: Tensors, shape: Shape) -> str | None:
        if "gains" in tensors:
            return None
        return format_name(self.activations, self.block_size(shape[1]), shape[1])

    def plan_multiply(
        self,
        plan: PlanBuilder,
        x: Matrix,
        tensors: Tensors,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        return scaled_gemm.plan(plan, x, self.codec.matrix(tensors, x.k), bias, dtype)

    def plan_gradient(
        self, plan: PlanBuilder, gradient: Tensor, tensors: Tensors, shape: Shape
    ) -> Tensor:
        weight = unpacked(plan, self.codec.matrix(tensors, shape[1]))
        backward = int8_gradient if self.int8_backward else float_gradient
        return _with_gains(
            plan, backward.plan(plan, gradient, weight, self.block_size(shape[1])), tensors
        )


def _rotated_linear(x: Tensor, block: int, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(hadamard.rotate(x, block), weight, bias)


def _with_gains(plan: PlanBuilder, rows: Tensor, tensors: Tensors) -> Tensor:
    if "gains" not in tensors:
        return rows
    scaled = plan.empty(rows.shape, rows.dtype)
    return plan.call(lambda x, gains: (x * gains).to(x.dtype), rows, tensors["gains"], into=scaled)
