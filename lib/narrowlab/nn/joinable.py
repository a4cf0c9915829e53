"""`w4a16` for the layers that vLLM and SGLang join into one, under one tensor scale.

Such a layer takes a power of two as its scale. Its block scales are floats, so that costs no
accuracy, and they can later move to a sibling's scale by their exponents alone.
"""

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Tensors
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import swizzle

JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def siblings(name: str) -> list[str]:
    """The names of the layers that a server would join with this one, its own included."""
    own = name.rpartition(".")[2]
    family = next((family for family in JOINED if own in family), (own,))
    return [name.removesuffix(own) + part for part in family]


def has_tensor_scale(format: Format) -> bool:
    return isinstance(format, WeightOnly) and format.name == "w4a16"


def is_joinable(format: Format, tensors: Tensors) -> bool:
    return has_tensor_scale(format) and bool(torch.frexp(tensors["scales"].cpu()).mantissa == 0.5)


def quantize(weight: Tensor, joined: bool, slices: int) -> Tensors:
    codes, block_scales, scale = nvfp4.encode_weight(weight.contiguous(), slices, joined)
    return {"codes": codes, "scales": scale, "block_scales": swizzle(block_scales)}
