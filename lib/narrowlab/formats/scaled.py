"""Our formats: a rotation, a codec for the weight, and a grid for the activations."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.formats.base import Format, Layout, Shape, Slot, Tensors
from narrowlab.formats.codecs import Codec
from narrowlab.numerics import hadamard
from narrowlab.ops.decode import scale_rows
from narrowlab.ops.gemm import scaled_gemm
from narrowlab.ops.gradient import float_gradient, int8_gradient
from narrowlab.ops.int8_linear import cuda as planned
from narrowlab.ops.int8_linear import int8_linear
from narrowlab.ops.nvfp4_gemm import nvfp4_gemm
from narrowlab.ops.packed_gemm import packed_gemm
from narrowlab.ops.producers.activations import format_name
from narrowlab.ops.shortcuts import Launched
from narrowlab.ops.tokens import Grid, Tokens, quantize_tokens


@dataclass(frozen=True)
class Scaled(Format):
    name: str
    codec: Codec
    activations: Grid | None  # None leaves them unquantized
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

    @cached_property
    def relaunches(self) -> bool:  # type: ignore[override]
        return bool(self.codec.packing and self.activations)

    def variant(self, option: str) -> "Scaled":
        """This format with one option changed, as in `rotation=64` or `activations=none`."""
        name, (key, _, value) = f"{self.name}+{option}", option.partition("=")
        if key == "rotation" and value in map(str, hadamard.BLOCK_SIZES):
            return replace(self, name=name, rotation=int(value), k_multiple=max(16, int(value)))
        if option == "activations=none":
            return replace(self, name=name, activations=None)
        if option == "activations=int8" and self.activations == "int4":
            return replace(self, name=name, activations="int8")
        if option == "backward=int8" and self.codec.packing:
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
        return self._unrotate(self._decode(tensors, shape, torch.float32), tensors)

    def linear(self, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape) -> Tensor:
        x, block = _with_gains(x, tensors), self.block_size(shape[1])
        if self.activations is None:
            weight = self._decode(tensors, shape, x.dtype)
            bias = None if bias is None else bias.to(x.dtype)
            return functional.linear(hadamard.rotate(x, block), weight, bias)
        if self.codec.packing:
            return int8_linear(x, self.activations, block, *self._packed(tensors), bias)
        return self.multiply(quantize_tokens(x, self.activations, block), tensors, bias, x.dtype)

    def input_format(self, tensors: Tensors, shape: Shape) -> str | None:
        if "gains" in tensors:
            return None
        return format_name(self.activations, self.block_size(shape[1]), shape[1])

    def multiply(
        self, tokens: Tokens, tensors: Tensors, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        codec, codes = self.codec, tensors["codes"]
        if codec.packing:
            return packed_gemm(*tokens[:2], *self._packed(tensors), bias, dtype)
        scales = codec.scales(tensors)
        if self.activations == "nvfp4":
            return nvfp4_gemm(*tokens, codes, scales, tensors["block_scales"], bias, dtype)
        operand = codec.operand(tensors, (codes.shape[0], tokens.codes.shape[1]))
        return scaled_gemm(*tokens[:2], operand, scales, bias, dtype)

    def relaunch(
        self, x: Tensor, x_scales: Tensor | None, tensors: Tensors, bias: Tensor | None, y: Tensor
    ) -> Launched | None:
        if not (x.is_cuda and self.activations) or tensors.keys() & self.extras((0, 0)):
            return None
        block, packed = self.block_size(x.shape[1]), self._packed(tensors)
        problem = planned.problem_of(x, self.activations, block, *packed, bias)
        launch = planned.relaunch(problem._replace(dtype=y.dtype), quantizes=x_scales is None)
        codes, ratios, _, scales = packed
        return Launched(launch, [x, x_scales, codes, ratios, scales, bias, y]) if launch else None

    def input_gradient(self, gradient: Tensor, tensors: Tensors, shape: Shape) -> Tensor:
        if not self.codec.packing or gradient.shape[0] == 0:
            return self._unrotate(gradient @ self._decode(tensors, shape, gradient.dtype), tensors)
        weight = self.codec.operand(tensors, shape), self.codec.scales(tensors)
        backward = int8_gradient if self.int8_backward else float_gradient
        return _with_gains(backward(gradient, *weight, self.block_size(shape[1])), tensors)

    def _packed(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, int, Tensor]:
        """As the int8 ops take an integer weight."""
        assert self.codec.packing
        return tensors["codes"], tensors.get("ratios"), self.codec.packing, tensors["scales"]

    def _decode(self, tensors: Tensors, shape: Shape, dtype: torch.dtype) -> Tensor:
        return scale_rows(self.codec.operand(tensors, shape), self.codec.scales(tensors), dtype)

    def _unrotate(self, rows: Tensor, tensors: Tensors) -> Tensor:
        return _with_gains(hadamard.rotate(rows, self.block_size(rows.shape[1])), tensors)


def _with_gains(rows: Tensor, tensors: Tensors) -> Tensor:
    return (rows * tensors["gains"]).to(rows.dtype) if "gains" in tensors else rows
