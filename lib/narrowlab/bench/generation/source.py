"""The language model, the tokens that it is given, and its conversions."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from narrowlab.bench.generation.parameters import LLAMA, QWEN, Parameters
from narrowlab.bench.models import texts
from narrowlab.bench.models.skeleton import explained, folder_of, skeleton_of
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines.variants import twin
from narrowlab.bench.runner import Skipped
from narrowlab.convert.planning import declared_bytes
from narrowlab.convert.quantize import quantize
from narrowlab.formats.libraries import is_library_weight
from narrowlab.formats.registry import resolve
from narrowlab.integrations.fusion import fusable_blocks, fuse
from narrowlab.nn.dense import is_linear, shape_of
from narrowlab.nn.mixture import why_not_stacked
from narrowlab.nn.stacks import named_layers
from narrowlab.nn.storage import resident_bytes

TORCHAO = "torchao int4"
LLAMA_SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN_SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
BUILT_IN = {LLAMA: ("llama", LLAMA_SIZES), QWEN: ("qwen3_moe", QWEN_SIZES)}


@dataclass
class Source:
    """It is checked, and any weights are fetched, before anything is measured."""

    config: Any
    place: str | None  # of the weights, unless they are random
    text: list[int]

    @classmethod
    def find(cls, parameters: Parameters) -> "Source":
        name, dtype = parameters.model, parameters.torch_dtype
        skeleton: Any = None if name in BUILT_IN else skeleton_of(name, dtype)
        if skeleton is None:
            kind, sizes = BUILT_IN[name]
            with torch.device("meta"):
                skeleton = _random(transformers.AutoConfig.for_model(kind, **sizes), dtype)
        if "" not in fusable_blocks(skeleton):
            raise ParameterError(
                f"model: {name} is a {type(skeleton).__name__} that nl.fuse cannot take; "
                "it knows Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE"
            )
        _check_fit(skeleton, parameters)
        if parameters.weights == "random":
            return cls(skeleton.config, None, [])
        with explained(name):
            place = str(folder_of(name) or name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(place)
            transformers.AutoModelForCausalLM.from_pretrained(place)  # which maps the files
        text = tokenizer("\n".join(texts.manual()), verbose=False).input_ids
        return cls(skeleton.config, place, text)

    def load(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """It is greedy, and watches for an end token that never comes."""
        if self.place:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.place, dtype=dtype)
        else:
            with device:
                model = _random(self.config, dtype)
        never = {"eos_token_id": self.config.vocab_size, "pad_token_id": 0}
        model.generation_config = transformers.GenerationConfig(**never)
        return model.to(device).eval().requires_grad_(False)

    def tokens(self, batch: int, count: int, device: torch.device) -> Tensor:
        """Stretches of Python's manual, or random ones for random weights."""
        if not self.text:
            return torch.randint(self.config.vocab_size, (batch, count)).to(device)
        places = torch.arange(batch * count).view(batch, count) % len(self.text)
        return torch.tensor(self.text)[places].to(device)


def converted(dense: Any, format: Any) -> nn.Module:
    """A twin with its experts, and all its linear layers but the head, in `format`."""
    if format and mixtures(dense):
        if format == TORCHAO:
            raise Skipped("torchao's int4 would leave the experts dense")
        if reason := why_not_stacked(resolve(format)):
            raise Skipped(reason)
    if format != TORCHAO:
        return quantize(twin(dense), format, exclude="lm_head") if format else dense
    if dense.device.type != "cuda" or dense.dtype != torch.bfloat16:
        raise Skipped("torchao's int4 needs a CUDA device and bf16")
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    model: Any = twin(dense)
    packing: Any = "tile_packed_to_4d"  # for tinygemm, as in gpt-fast
    quantize_(model.model, Int4WeightOnlyConfig(128, False, int4_packing_format=packing))
    if not any(map(is_library_weight, model.parameters())):
        raise Skipped("torchao left every layer unchanged")
    return model


def mixtures(model: Any) -> list[Any]:
    """The blocks that have a router and experts."""
    return [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]


def fused(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            return fuse(twin(model))
        except UserWarning as left:
            raise Skipped(str(left)) from None


def cache_bytes(model: Any, tokens: float) -> float:
    """Of the keys and values of that many tokens."""
    attention = model.model.layers[0].self_attn
    return (
        2 * len(model.model.layers) * attention.k_proj.out_features * model.dtype.itemsize * tokens
    )


def _random(config: Any, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _check_fit(skeleton: Any, parameters: Parameters) -> None:
    """All the contenders are resident at once, so that they can take turns."""
    shapes = [shape_of(one) for _, one in named_layers(skeleton.model) if is_linear(one)]
    dense, memory = resident_bytes(skeleton), parameters.capacity.memory_bytes
    sizes = (declared_bytes(one, shape) or 0 for one in parameters.formats for shape in shapes)
    if (weights := dense + sum(sizes)) > memory:
        name, hint = ("model", "a smaller one") if dense > memory else ("formats", "fewer formats")
        raise parameters.too_large(name, weights, memory, hint)
    for case in parameters.cases:
        batch, count = case["batch"], case["context"] + parameters.new_tokens
        caches = (len(parameters.contenders) + 1) * cache_bytes(skeleton, batch * count)
        if (needed := weights + int(caches)) > memory:
            name = "batch" if batch > case["context"] else "context"
            raise parameters.too_large(name, needed, memory, "a smaller batch or context")
