"""The reference's two steps, each on its best kernel."""

from functools import partial

from narrowlab.ops import decode, gemm
from narrowlab.ops.packed_gemm import reference

packed_gemm = partial(reference.packed_gemm, decoders=decode, products=gemm)
