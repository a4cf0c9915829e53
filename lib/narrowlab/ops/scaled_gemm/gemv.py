"""Planning `csrc/int8_gemv.cu`, which reads packed weights once for a few tokens."""

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.decode import RUN, packing, packing_defines
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel, type_name

ROWS, DEPTH, MOST_TOKENS = 16, 4, 16


def epilogue_defines(*dtypes: torch.dtype | None) -> dict[str, int | str]:
    """For int8_epilogue.cuh, from the types of the output and the bias."""
    out, bias = map(type_name, dtypes)
    return {"BF16": dtypes[0] != torch.float16, "OUT_TYPE": out, "BIAS_TYPE": bias}


def scaled_gemm(
    plan: PlanBuilder, y: Tensor, a: Matrix, b: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> None:
    # On an H100, plain int8 weights are better off in the GEMM beyond eight tokens.
    (m, n), most = y.shape, 8 if b.encoding == "int8" else MOST_TOKENS
    require(a.is_integer and b.is_integer, "needs int8 operands")
    require(m <= most, f"takes at most {most} tokens")
    require(a.k % 32 == 0 and dtype != torch.float64, "needs K divisible by 32, and no float64")
    blocks = ceil_div(n, ROWS)
    # K is split until every multiprocessor has enough warps.
    warps = min(
        ceil_div(20 * plan.target.multiprocessors, blocks), ceil_div(a.k, 4 * RUN * DEPTH), 16
    )
    defines = packing_defines(*packing(b)) | epilogue_defines(
        dtype, None if bias is None else bias.dtype
    )
    defines |= {"DEPTH": DEPTH, "WARPS": warps, "PANELS": ceil_div(m, 8)}
    kernel = cuda_kernel(plan.target, "int8_gemv", "PPPPPPPII", 32 * warps, defines)
    plan.launch(kernel, (blocks, 1), a.codes, b.codes, b.ratios, a.scales, b.scales, bias, y, m, n)
