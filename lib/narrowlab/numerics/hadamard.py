"""ConvRot's rotation: the regular Hadamard matrix, which is symmetric and its own inverse."""

import torch
from torch import Tensor

from narrowlab.numerics.constants import constant

BLOCK_SIZES = (256, 64, 16, 4, 1)


def block_size(k: int) -> int:
    """The largest power of four, up to 256, that divides `k`."""
    return next(size for size in BLOCK_SIZES if k % size == 0)


@constant
def matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The `size`×`size` rotation. Its entries are ±1/√size, exact in every float type."""
    base = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    power = base.new_ones(1, 1)
    while len(power) < size:
        power = torch.kron(power, base)
    return power.to(device=device, dtype=dtype)


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` columns by the rotation, in the dtype of `x`."""
    if size == 1:
        return x
    return (x.reshape(-1, size) @ matrix(size, x.dtype, x.device)).view(x.shape)
