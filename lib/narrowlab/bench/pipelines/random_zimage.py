"""Z-Image-Turbo at its full size, with random weights and no text encoder. Needs no download."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

TRANSFORMER: dict[str, Any] = {}  # diffusers' defaults are Turbo's sizes
VAE: dict[str, Any] = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
CAPTION_TOKENS = 20  # a short prompt


def transformer() -> nn.Module:
    model = diffusers.ZImageTransformer2DModel(**TRANSFORMER)
    # They start as zeros, and torchao's row-wise FP8 turns a token of zeros into NaN.
    for token in (model.x_pad_token, model.cap_pad_token):
        nn.init.normal_(token)
    return model


def pipeline(device: torch.device, dtype: torch.dtype, seed: int) -> Any:
    """Initialised on `device` in `dtype`, with no wider copy on the way."""
    torch.manual_seed(seed)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            models = {"transformer": transformer(), "vae": diffusers.AutoencoderKL(**VAE)}
    finally:
        torch.set_default_dtype(default)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(scheduler, text_encoder=None, tokenizer=None, **models)


def captions(model: Any, seed: int) -> dict[str, list[Tensor]]:
    """The arguments that stand in for an encoded prompt."""
    shape = 2, CAPTION_TOKENS, model.config.cap_feat_dim
    features = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    positive, negative = features.to(model.device, model.dtype)
    return {"prompt_embeds": [positive], "negative_prompt_embeds": [negative]}
