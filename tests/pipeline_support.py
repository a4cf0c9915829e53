"""Each family's pipeline, small enough for a test, with the real classes of all its parts."""

from dataclasses import replace

import diffusers
import tokenizers
import torch
import transformers

import zimage_support
from narrowlab.bench.pipelines import families, random_weights

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}
AXES = {"axes_dims_rope": (16, 24, 24), "joint_attention_dim": 32}
VAE = {"block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2}
VIDEO_VAE = {"base_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
OPTIONS = {  # of the transformer, and of the VAE
    "Z-Image": (zimage_support.TRANSFORMER, VAE),
    "FLUX.1": (HEADS | AXES | {"pooled_projection_dim": 16}, VAE),
    "FLUX.2": (HEADS | {"axes_dims_rope": (16,) * 4, "joint_attention_dim": 48}, VAE),
    "Qwen-Image": (HEADS | AXES, VIDEO_VAE),
    "Wan": (HEADS | {"text_dim": 32, "ffn_dim": 256}, VIDEO_VAE),
}
TINY = {
    one.name: replace(
        one,
        blocks=dict.fromkeys(one.blocks, 2 // len(one.blocks)),
        transformer_options=one.transformer_options | OPTIONS[one.name][0],
        vae_options=one.vae_options | OPTIONS[one.name][1],
    )
    for one in families.FAMILIES
}
WORDS = ["?", "a", "red", "blue", "fox"]
TEXT = {"vocab_size": len(WORDS), "intermediate_size": 16, "num_attention_heads": 1}
T5 = {"vocab_size": len(WORDS), "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1}
VISION = {"hidden_size": 8, "intermediate_size": 8}


def save_pipeline(name, folder):
    """With a text encoder, as a trained one comes. Z-Image's is in `zimage_support`."""
    parts = random_weights.pipeline(torch.device("cpu"), torch.float32, 0, TINY[name]).components
    parts |= {key: tokenizer() for key in parts if key.startswith("tokenizer")}
    parts |= zip(("text_encoder", "text_encoder_2"), text_encoders(name), strict=False)
    getattr(diffusers, TINY[name].pipeline)(**parts).save_pretrained(folder)
    return folder


def tokenizer():
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="?")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="?",
        model_max_length=77,
        chat_template="{{ messages[-1].content[0].text }}",
    )


def text_encoders(name):
    if name == "FLUX.1":
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        clip = transformers.CLIPTextConfig(**TEXT, **ends, hidden_size=16, num_hidden_layers=1)
        t5 = transformers.T5Config(**T5)
        return [transformers.CLIPTextModel(clip), transformers.T5EncoderModel(t5)]
    if name == "Wan":
        return [transformers.UMT5EncoderModel(transformers.UMT5Config(**T5))]
    text = TEXT | {"num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}
    if name == "FLUX.2":  # which joins the outputs of layers 10, 20 and 30
        text |= {"model_type": "mistral", "hidden_size": 16, "head_dim": 4, "num_hidden_layers": 30}
        vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Mistral3Config(text_config=text, vision_config=vision)
        return [transformers.Mistral3ForConditionalGeneration(config)]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text |= {"hidden_size": 32, "num_hidden_layers": 1, "rope_parameters": rope}
    vision = VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return [transformers.Qwen2_5_VLForConditionalGeneration(config)]
