"""The stack of blocks that the study measures."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from narrowlab.bench.executed import Forward
from narrowlab.bench.layers import frozen_linear


class Block(nn.Module):
    """A feed-forward branch, then two square layers where attention would be."""

    def __init__(self, dim: int, generator: torch.Generator, dtype: torch.dtype) -> None:
        super().__init__()

        def linear(k: int, n: int) -> nn.Linear:
            def draw(*shape: int) -> Tensor:  # as nn.Linear initialises itself
                values = torch.empty(shape, device=generator.device)
                return values.uniform_(-(k**-0.5), k**-0.5, generator=generator).to(dtype)

            return frozen_linear(draw(n, k), draw(n))

        self.up, self.down = linear(dim, 4 * dim), linear(4 * dim, dim)
        self.a, self.b = linear(dim, dim), linear(dim, dim)

    def forward(self, h: Tensor) -> Tensor:
        h = h + self.down(functional.gelu(self.up(functional.layer_norm(h, h.shape[-1:]))))
        return h + self.b(self.a(functional.layer_norm(h, h.shape[-1:])))


def build(blocks: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> nn.Module:
    generator = torch.Generator(device).manual_seed(seed)
    return nn.Sequential(*(Block(dim, generator, dtype) for _ in range(blocks)))


def blockwise(forward: Forward, *, checkpointed: bool = False) -> Forward:
    """Run a stack by applying `forward` to each block, so that one compiled graph serves all."""

    def run(stack: nn.Module, h: Tensor) -> Tensor:
        for block in stack.children():
            h = (
                checkpoint(forward, block, h, use_reentrant=False, preserve_rng_state=False)
                if checkpointed
                else forward(block, h)
            )
        return h

    return run
