"""The codebook formats' rotation: a signed permutation, then Sylvester's Hadamard matrix."""

import torch
from torch import Tensor

from narrowlab.numerics.constants import constant

LARGEST_FACTOR = 64


def block_size(k: int) -> int:
    """The largest power of two that divides `k`."""
    return k & -k


def draw(k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The int32 permutation and the int8 signs that every layer with `k` inputs is given."""
    generator = torch.Generator().manual_seed(0)
    permutation = torch.randperm(k, generator=generator, device="cpu")
    coins = torch.randint(2, (k,), generator=generator, dtype=torch.int8, device="cpu")
    return permutation.to(device, torch.int32), (2 * coins - 1).to(device)


def rotate(x: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    """The rows of (M, K) `x` in the rotated basis, in fp32."""
    return _transform(x.gather(1, permutation.long().expand_as(x)).float().mul_(signs))


def unrotate(z: Tensor, permutation: Tensor, signs: Tensor) -> Tensor:
    """The inverse of `rotate`, in the dtype of `z`."""
    shuffled = _transform(z.float()).mul_(signs).to(z.dtype)
    return shuffled.gather(1, permutation.argsort().expand_as(z))


def _transform(x: Tensor) -> Tensor:
    """The matrix is a Kronecker product of small ones, which are applied in turn."""
    block = block_size(x.shape[1])
    done = min(block, LARGEST_FACTOR)
    y = x.reshape(-1, done) @ _factor(done, x.device)
    while done < block:
        size = min(block // done, LARGEST_FACTOR)
        y = (
            _factor(size, x.device)
            .expand(x.numel() // (size * done), -1, -1)
            .bmm(y.view(-1, size, done))
        )
        done *= size
    return y.view(x.shape).mul_(block**-0.5)


@constant
def _factor(size: int, device: torch.device) -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device)
