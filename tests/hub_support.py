"""Tiny random models of transformers' and diffusers' real classes."""

import torch

BACKENDS = ["convrot8", "w4a16", "int8", "qint8"]  # ours twice, torchao's and quanto's


def llama(kind="LlamaForCausalLM", **options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 104, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=48, pad_token_id=0, **options
    )
    return getattr(transformers, kind)(config).eval()


def gpt2():
    from transformers import GPT2Config, GPT2Model

    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 48, "n_positions": 8}
    return GPT2Model(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


IDS = torch.arange(1, 17).view(2, 8)


def flux(heads=1, **options):
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        in_channels=64,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=heads,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(16, 24, 24),
        **options,
    ).eval()


@torch.no_grad()
def run_flux(model, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    image, text = (torch.randn(1, rows, 64, generator=generator) for rows in (16, 4))
    positions = torch.arange(48.0).view(16, 3), torch.zeros(4, 3)
    inputs = image, text, text[:, 0], torch.ones(1), *positions
    return model(*(one.to(device, model.dtype) for one in inputs)).sample


def flux_pipeline(transformer):
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    return FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, vocab_size=48, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config).eval()


def gpt2_with_head():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel(gpt2().config).eval()


MODELS = {
    "llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "gpt2": gpt2_with_head,
    "t5": t5,
    "flux": flux,
}


@torch.no_grad()
def run(model, device="cpu"):
    """The output of any of `MODELS`."""
    if "Flux" in type(model).__name__:
        return run_flux.__wrapped__(model, device)
    ids = IDS.to(device)
    options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, use_cache=False, **options).logits
