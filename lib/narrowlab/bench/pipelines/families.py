"""The models that can be named briefly, and built with random weights at their real sizes."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """Classes go by their names in diffusers, and their options are those beside its defaults."""

    name: str
    hub_id: str
    pipeline: str
    transformer: str
    vae: str
    blocks: dict[str, int]  # the transformer's options that count them
    captions: dict[str, tuple[int | str, ...]]  # shapes; a name is an option of the transformer
    transformer_options: dict[str, Any] = field(default_factory=dict)
    vae_options: dict[str, Any] = field(default_factory=dict)
    lists_captions: bool = False  # rather than stacking them in a batch


FLUX_VAE = {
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
ZIMAGE = Family(
    "Z-Image",
    "Tongyi-MAI/Z-Image-Turbo",
    "ZImagePipeline",
    "ZImageTransformer2DModel",
    "AutoencoderKL",
    blocks={"n_layers": 30},
    captions={"prompt_embeds": (20, "cap_feat_dim")},  # a short prompt
    vae_options=FLUX_VAE,
    lists_captions=True,
)
FAMILIES = [
    ZIMAGE,
    Family(
        "FLUX.1",
        "black-forest-labs/FLUX.1-dev",
        "FluxPipeline",
        "FluxTransformer2DModel",
        "AutoencoderKL",
        blocks={"num_layers": 19, "num_single_layers": 38},
        captions={
            "prompt_embeds": (512, "joint_attention_dim"),
            "pooled_prompt_embeds": ("pooled_projection_dim",),
        },
        transformer_options={"guidance_embeds": True},
        vae_options=FLUX_VAE,
    ),
    Family(
        "FLUX.2",
        "black-forest-labs/FLUX.2-dev",
        "Flux2Pipeline",
        "Flux2Transformer2DModel",
        "AutoencoderKLFlux2",
        blocks={"num_layers": 8, "num_single_layers": 48},
        captions={"prompt_embeds": (512, "joint_attention_dim")},
    ),
    Family(
        "Qwen-Image",
        "Qwen/Qwen-Image",
        "QwenImagePipeline",
        "QwenImageTransformer2DModel",
        "AutoencoderKLQwenImage",
        blocks={"num_layers": 60},
        captions={"prompt_embeds": (256, "joint_attention_dim"), "prompt_embeds_mask": (256,)},
    ),
    Family(
        "Wan",
        "Wan-AI/Wan2.1-T2V-14B-Diffusers",
        "WanPipeline",
        "WanTransformer3DModel",
        "AutoencoderKLWan",
        blocks={"num_layers": 40},
        captions={"prompt_embeds": (512, "text_dim")},
    ),
]


def family_named(model: str) -> Family | None:
    """By `flux1`, `FLUX.1`, `FLUX.1-dev` or the Hub id, whatever the case and punctuation."""
    for one in FAMILIES:
        if _plain(model) in map(_plain, (one.name, one.hub_id, one.hub_id.partition("/")[2])):
            return one
    return None


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())
