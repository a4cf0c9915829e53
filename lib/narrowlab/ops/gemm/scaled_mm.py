"""FP8 through PyTorch's own row-scaled GEMM."""

import torch
from torch import Tensor


def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return torch._scaled_mm(
        a.view(torch.float8_e4m3fn),
        b.view(torch.float8_e4m3fn).T,
        a_scales[:, None],
        b_scales[None, :],
        bias,
        out_dtype=dtype,
        use_fast_accum=True,
    )
