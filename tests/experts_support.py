"""Small models of transformers' own classes that have stacked experts."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "initializer_range": 0.08,
    "eos_token_id": None,
}
FAMILIES = {
    "Mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 96, "intermediate_size": 64},
    "GptOss": {"num_local_experts": 4, "intermediate_size": 96, "hidden_size": 160},
}
FORMATS = ["w4a16", "int4g32", "int4g128", "w8a16", "convrot8"]


def mixture_model(family, dtype=torch.float32, **changes):
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.normal_(0, 0.3)
    return model.to(dtype)


def experts_of(family, device="cpu", dtype=torch.float32, **changes):
    model = mixture_model(family, dtype, num_hidden_layers=1, **changes)
    return model.model.layers[0].mlp.experts.to(device)


def routing(m, count, top_k=2, device="cpu"):
    shares, chosen = torch.randn(m, count).softmax(1).topk(top_k)
    return chosen.to(device), shares.to(device)
