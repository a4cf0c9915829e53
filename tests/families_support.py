"""Small transformers of the families that `nl.fuse` knows, and a step of each, option by option."""

import copy

import diffusers
import torch

import narrowlab as nl

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64, "in_channels": 16, "num_layers": 2}
IMAGES = HEADS | {"joint_attention_dim": 32, "axes_dims_rope": (16, 24, 24)}
FLUX = IMAGES | {"num_layers": 1, "num_single_layers": 1}
WAN = HEADS | {"text_dim": 32, "ffn_dim": 256, "rope_max_seq_len": 32}
FAMILIES = ["flux", "flux2", "qwen", "wan"]
MODELS = {
    "flux": ("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 16}),
    "flux2": ("Flux2Transformer2DModel", FLUX | {"axes_dims_rope": (16,) * 4}),
    "qwen": ("QwenImageTransformer2DModel", IMAGES | {"out_channels": 4}),
    "wan": ("WanTransformer3DModel", WAN),
}
CHANGES = {
    "edit": {"zero_cond_t": True},
    "image to video": {"image_dim": 32, "added_kv_proj_dim": 128},
    "no cross norm": {"cross_attn_norm": False},
}
TEXT, HEIGHT, WIDTH = 7, 4, 5
IMAGE = HEIGHT * WIDTH


def transformer(family, option=None):
    """Initial weights would hide a norm, a bias or a gate that is left out or swapped."""
    name, sizes = MODELS[family]
    model = getattr(diffusers, name)(**sizes | CHANGES.get(option, {})).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name and weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        elif "mod" in name or "norm" in name or "table" in name:
            weight *= 4
    if option == "joined":
        model.fuse_qkv_projections()
    return model.requires_grad_(False).eval()


def variant(model, format=None, fuse=False):
    model = copy.deepcopy(model)
    model = nl.quantize(model, format, min_features=128) if format else model
    return nl.fuse(model) if fuse else model


def step(model, option=None, batch=2, seed=1):
    generator, name = torch.Generator().manual_seed(seed), type(model).__name__
    device, dtype = model.device, model.dtype

    def draw(*shape):
        return torch.randn(batch, *shape, generator=generator).to(device, dtype)

    def places(count, axes):
        return torch.randint(9, (count, axes), generator=generator).to(device)

    x, text = draw(IMAGE, 16), draw(0 if option == "no prompt" else TEXT, 32)
    given = {"timestep": torch.linspace(0.3, 0.6, batch, device=device)}
    seen = torch.arange(TEXT + IMAGE, device=device) != torch.arange(batch, device=device)[:, None]
    if name.startswith("Flux"):
        axes = len(model.config.axes_dims_rope)
        given |= {"img_ids": places(IMAGE, axes), "txt_ids": places(text.shape[1], axes)}
        given |= {"pooled_projections": draw(16)} if axes == 3 else {"guidance": given["timestep"]}
        if option == "mask":
            given["joint_attention_kwargs"] = {"attention_mask": seen[:, None, None]}
        if option == "controlnet":
            given["controlnet_single_block_samples"] = [draw(IMAGE, 128)]
    elif name.startswith("Qwen"):
        frames = [(1, 2, WIDTH)] * 2 if option == "edit" else [(1, HEIGHT, WIDTH)]
        given["img_shapes"] = [frames] * batch
        given["encoder_hidden_states_mask"] = seen[:, :TEXT] if option == "mask" else None
    else:
        x, given["timestep"] = draw(16, 2, 4, 6), given["timestep"] * 1000
        if option == "time by token":
            given["timestep"] = draw(12).float().abs() * 500
        if option == "image to video":
            text, given["encoder_hidden_states_image"] = draw(512, 32), draw(9, 32)
    if option == "controlnet":
        given["controlnet_block_samples"] = [draw(IMAGE, 128)]
    return model(hidden_states=x, encoder_hidden_states=text, **given).sample
