"""The specification of `gated_residual`."""

from torch import Tensor
from torch.nn import functional


def gated_residual(
    x: Tensor, branch: Tensor, weight: Tensor, gate: Tensor | None, eps: float
) -> Tensor:
    """x + gate·RMSNorm(branch)·weight, in fp32, rounded once to the dtype of (B, S, D) `x`."""
    normed = functional.rms_norm(branch.float(), x.shape[-1:], weight.float(), eps)
    return (x + (normed if gate is None else gate * normed)).to(x.dtype).contiguous()
