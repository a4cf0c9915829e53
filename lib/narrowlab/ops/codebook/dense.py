"""The dense product that follows decoding, for as many rows as make that pay."""

import torch
from torch import Tensor

from narrowlab.runtime.device import without_autocast


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    with without_autocast(x.device):
        if bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(bias.to(x.dtype), x, weight.T, out=out)
