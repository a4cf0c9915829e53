"""A Z-Image small enough for a test, with every part of the real one."""

import diffusers
import torch

TRANSFORMER = {
    "dim": 192,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 3,
    "n_kv_heads": 3,
    "cap_feat_dim": 64,
    "axes_dims": [16, 24, 24],
}
VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 8],
    "norm_num_groups": 4,
    "latent_channels": 16,
    "shift_factor": 0.1,
}


def transformer(**changes):
    """Norm weights of one, as initialised, would hide a norm that is left out or swapped."""
    model = diffusers.ZImageTransformer2DModel(**TRANSFORMER | changes).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        if "adaLN" in name:
            weight *= 4
    return model.eval()


def save_pipeline(folder):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate(["?", "a", "red", "blue", "fox"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="?", chat_template="{{ messages[0].content }}"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = transformers.Qwen3Config(
        vocab_size=len(words), num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    torch.manual_seed(0)
    diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.AutoencoderKL(**VAE),
        transformers.Qwen3Model(config),
        tokenizer,
        transformer(),
    ).save_pretrained(folder)
    return folder
