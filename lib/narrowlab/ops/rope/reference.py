"""The specification of `norm_rope`."""

import torch
from torch import Tensor
from torch.nn import functional


def norm_rope(x: Tensor, weight: Tensor, turns: Tensor, eps: float) -> Tensor:
    """RMSNorm each head of (B, S, H, D) `x`, then turn its neighbouring channels in pairs.

    `weight` is (D,), and `turns` is (B, S, D/2) complex64. All in fp32, rounded once at the end.
    """
    normed = functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    pairs = torch.view_as_complex(normed.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns.unsqueeze(2)).flatten(3).to(x.dtype).contiguous()
