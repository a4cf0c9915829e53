"""The references, with their heaviest step on a kernel: for what the fused kernels cannot take."""

from functools import partial

from narrowlab.ops.decode import scale_rows
from narrowlab.ops.gemm import scaled_gemm
from narrowlab.ops.gradient import reference

float_gradient = partial(reference.float_gradient, decode=scale_rows)
int8_gradient = partial(reference.int8_gradient, multiply=scaled_gemm)
