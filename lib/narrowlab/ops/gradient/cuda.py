"""Both gradients with no pass of their own for the rotation."""

import struct
from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.gemm import wgmma
from narrowlab.ops.producers import cuda as producers
from narrowlab.ops.producers.recipe import Operands, Recipe
from narrowlab.ops.tokens.reference import empty_tokens
from narrowlab.runtime.launch import Kernel, address

UNROTATE, TRANSPOSE = struct.Struct("3P"), struct.Struct("4P2I")  # their `Arguments`


@cache
def _unrotate(device: torch.device, k: int, rotation: int, dtype: torch.dtype) -> Kernel:
    defines = {"D": k, "ROTATION": rotation, "BF16": int(dtype == torch.bfloat16)}
    return Kernel("int8_unrotate", defines, device, 32 * ceil_div(k, 1024), overlaps=True)


@cache
def _transpose(device: torch.device) -> Kernel:
    return Kernel("int8_transpose", {"BF16": 1}, device, 256, overlaps=True)


def float_gradient(gradient: Tensor, codes: Tensor, scales: Tensor, rotation: int) -> Tensor:
    """gradient·(Ŵ′·H): the weight has to be decoded anyway, and is rotated on the way."""
    (n, k), weight = codes.shape, torch.empty_like(codes, dtype=gradient.dtype)
    arguments = UNROTATE.pack(codes.data_ptr(), scales.data_ptr(), weight.data_ptr())
    _unrotate(codes.device, k, rotation, gradient.dtype).launch(n, 1, arguments)
    return gradient @ weight


def int8_gradient(gradient: Tensor, codes: Tensor, scales: Tensor, rotation: int) -> Tensor:
    """The GEMM rotates its sums before it stores them."""
    (n, k), tokens = codes.shape, empty_tokens(gradient, "int8")
    transposed, gains = codes.new_empty(k, n), torch.empty_like(scales)
    arguments = TRANSPOSE.pack(*map(address, (codes, scales, transposed, gains)), n, k)
    _transpose(codes.device).launch(ceil_div(n, 128) * ceil_div(k, 128), 1, arguments)
    recipe = Recipe("plain", 0.0, "int8", 1, None, gradient.dtype)
    producers.produce(gradient, Operands(gains=gains), recipe, tokens[:2])
    return wgmma.scaled_gemm(*tokens[:2], transposed, None, None, gradient.dtype, rotation)
