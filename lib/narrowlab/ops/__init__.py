"""Operations: each a plain PyTorch reference and its fast implementations.

The names in `__all__` are public. Each function takes `impl=` and `out=`.
"""

from narrowlab.ops.attention.public import attention
from narrowlab.ops.codebook.public import matmul_packed_weight, pack_indices, unpack_indices
from narrowlab.ops.elementwise.modulation import split_modulation
from narrowlab.ops.quantize.activations import Activations
from narrowlab.ops.quantize.public import FromFp8, FromTable, adaln, gelu, quantize, swiglu
from narrowlab.ops.weight_only.public import dequantize_weight, quantize_weight, weight_only_linear
from narrowlab.ops.weight_only.reference import PackedWeight

__all__ = [
    "Activations",
    "FromFp8",
    "FromTable",
    "PackedWeight",
    "adaln",
    "attention",
    "dequantize_weight",
    "gelu",
    "matmul_packed_weight",
    "pack_indices",
    "quantize",
    "quantize_weight",
    "split_modulation",
    "swiglu",
    "unpack_indices",
    "weight_only_linear",
]
