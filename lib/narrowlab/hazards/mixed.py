"""A model with each kind of layer, in branches whose outputs cannot hide one another's errors."""

import torch
from diffusers.models.attention import AttentionMixin
from diffusers.models.transformers.transformer_flux import FluxAttention
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

WIDTH, TOKENS = 128, 64
ADAPTED = ["linear", "conv1d", "conv2d", "attention.to_v", "feed_forward.w2"]


class Mixed(nn.Module, AttentionMixin):  # type: ignore[misc]
    """Every layer is square, so that a transposed update would fit."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)
        self.conv1d = Conv1D(WIDTH, WIDTH)
        self.conv2d = nn.Conv2d(WIDTH // 4, WIDTH, 2, stride=2, bias=False)
        self.attention = FluxAttention(WIDTH, heads=2, dim_head=WIDTH // 2, bias=True)
        self.block = ZImageTransformerBlock(0, WIDTH * 3 // 2, 3, 3, 1e-5, True, modulation=False)
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """`x` is (1, TOKENS, 3/2·WIDTH)."""
        narrow = x[..., :WIDTH].contiguous()
        turns = torch.ones(1, TOKENS, WIDTH // 4, dtype=torch.complex64, device=x.device)
        return {
            "Linear": self.linear(narrow),
            "Conv1D": self.conv1d(narrow),
            "Conv2d": self.conv2d(narrow.view(1, WIDTH // 4, 16, 16)),
            "attention": self.attention(narrow),
            "block": self.block(x, None, turns) - x,
        }
