"""Other people's weight-only kernels, each as a layer and the weight that it decodes to."""

import json
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowlab.bench.runner import Skipped

GROUP = 128  # columns that share an int4 scale, as in GPTQ and AWQ checkpoints


class Tinygemm(nn.Module):
    """torch's own int4 kernel. It has no bias, so that takes a second launch."""

    packed: Tensor
    scales_and_zeros: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x, self.packed, GROUP, self.scales_and_zeros)
        return y if self.bias is None else y.add_(self.bias)


def _tinygemm(dense: nn.Linear, m: int) -> tuple[nn.Module, Tensor]:
    weight, (n, k) = dense.weight, dense.weight.shape
    if not weight.is_cuda or weight.dtype != torch.bfloat16 or k % GROUP or n % 8:
        raise Skipped(f"tinygemm needs a CUDA device, bf16, K divisible by {GROUP} and N by 8")
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).bfloat16()
    zeros = (low + 8 * scales).bfloat16()
    codes = ((groups - zeros) / scales).round().clamp(-8, 7)
    nibbles = (codes + 8).flatten(1).to(torch.uint8)
    layer = Tinygemm()
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    layer.register_buffer("packed", packed)
    layer.register_buffer(
        "scales_and_zeros", torch.cat([scales, zeros], 2).transpose(0, 1).contiguous()
    )
    layer.register_buffer("bias", dense.bias)
    return layer, (codes * scales + zeros).flatten(1)


class Humming(nn.Module):
    def __init__(self, layer: nn.Module, tuning: str) -> None:
        super().__init__()
        self.layer, self.tuning = layer, tuning

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, tuning_config=self.tuning)


def _humming(config: dict[str, Any], dense: nn.Linear, m: int) -> tuple[nn.Module, Tensor]:
    weight, (n, k) = dense.weight, dense.weight.shape
    if not find_spec("humming"):
        raise Skipped("Humming is not installed; pip install humming-kernels")
    if not weight.is_cuda or weight.element_size() != 2 or k % GROUP or n % 128:
        raise Skipped(
            f"Humming needs a CUDA device, 16-bit inputs, and K and N divisible by {GROUP}"
        )
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    has_bias = dense.bias is not None
    layer = HummingLayer(n, k, dict(config), has_bias=has_bias, torch_dtype=weight.dtype)
    schema = layer.to(weight.device).weight_schema
    tensors = schema.quant_tensor(weight, schema, weight.dtype)
    decoded = schema.dequant_tensors(tensors).float()
    layer.load_from_tensors(tensors | ({"bias": dense.bias} if has_bias else {}))
    layer.transform()
    # Its own choice for this M. Left to itself, it would first compile a kernel for every M.
    return Humming(layer, json.dumps(get_heuristics_config(layer.humming_config, m))), decoded


class Peer(NamedTuple):
    bits: int
    build: Callable[[nn.Linear, int], tuple[nn.Module, Tensor]]
    compiles: bool = True  # a kernel for each case


_NVFP4 = {
    "dtype": "float4e2m1",
    "group_size": 16,
    "scale_dtype": "float8e4m3",
    "scale_2_type": "tensor",
}
PEERS = {
    "tinygemm": Peer(4, _tinygemm, compiles=False),
    "humming_int4": Peer(4, partial(_humming, {"dtype": "int4", "group_size": GROUP})),
    "humming_nvfp4": Peer(4, partial(_humming, _NVFP4)),
    "humming_int8": Peer(8, partial(_humming, {"dtype": "int8"})),
}
