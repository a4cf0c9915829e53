"""Operations: each a plain PyTorch reference and its fast implementations.

The names in `__all__` are public. Each takes `impl=` and `out=`.
"""

from narrowlab.ops.weight_only.public import dequantize_weight, quantize_weight, weight_only_linear
from narrowlab.ops.weight_only.reference import PackedWeight

__all__ = ["PackedWeight", "dequantize_weight", "quantize_weight", "weight_only_linear"]
