"""The reference's two steps, each on its best kernel."""

from functools import partial

from narrowlab.ops.int8_linear import reference
from narrowlab.ops.packed_gemm import packed_gemm
from narrowlab.ops.tokens import quantize_tokens

int8_linear = partial(reference.int8_linear, quantize=quantize_tokens, multiply=packed_gemm)
