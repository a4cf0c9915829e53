"""What ffn.ipynb needs for its experts, which are transformers' own."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.bench import extras
from narrowlab.bench.case import Case
from narrowlab.bench.parameters import ParameterError, parsing
from narrowlab.bench.runner import Skipped
from narrowlab.convert.quantize import dequantize
from narrowlab.nn.storage import resident_bytes

QWEN3_30B = [128, 8, 2048, 768]


def read_sizes(value: Any) -> list[int]:
    """The experts, those that a token takes, K and H."""
    words = str(value).lower().replace("x", " ").replace("×", " ")
    sizes = list(map(parsing.whole(1), parsing.items(words)))
    if len(sizes) != 4 or sizes[1] > sizes[0]:
        raise ValueError(
            f"{value!r} is not the experts, how many of them a token takes, K and H, "
            "such as 128, 8, 2048, 768"
        )
    return sizes


def dense_experts(case: Case, count: int, top_k: int, width: int, inner: int) -> nn.Module:
    try:
        extras.require("model")
    except ParameterError as error:
        raise Skipped(str(error)) from None
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes = {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}
    config = qwen.Qwen3MoeConfig(hidden_size=width, **sizes, experts_implementation="grouped_mm")
    with case.device:
        experts = case.place(qwen.Qwen3MoeExperts(config))
    for stack in experts.parameters():
        stack.normal_(0, 0.02)
    return experts


def in_fp32(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """transformers' plain loop, on the weights that they decode to."""
    plain = dequantize(deepcopy(experts).float())
    plain.config._experts_implementation = "eager"
    return plain(x.float(), chosen, shares.float())


def bytes_read(experts: Any, chosen: Tensor) -> int:
    return resident_bytes(experts) * len(torch.unique(chosen)) // experts.num_experts
