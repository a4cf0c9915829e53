"""Joining and splitting quantized layers along N, without rounding them where that can be."""

from dataclasses import replace

import torch
from torch import Tensor

from narrowlab.convert.checkpoint.contents import Layer
from narrowlab.nn.quantized import encode

PER_ROW = ("codes", "scales", "ratios", "block_scales")  # in a `Scaled` format


def decoded(layer: Layer) -> Tensor:
    held = layer.format.held_shape(layer.tensors, layer.shape)
    return layer.format.dequantize(layer.tensors, held)[:, : layer.shape[1]]


def take(layer: Layer, index: Tensor) -> Layer:
    tensors = {
        key: tensor[index] if key in PER_ROW else tensor.clone()
        for key, tensor in layer.tensors.items()
    }
    return replace(layer, shape=(len(index), layer.shape[1]), tensors=tensors)


def join(parts: list[Layer]) -> tuple[Layer, float]:
    """Layers of one format as one, and how far that moves their weights.

    It does only if they differ in what all rows share, such as NVFP4's tensor scale.
    """
    first = parts[0]
    joined = replace(first, shape=(sum(part.shape[0] for part in parts), first.shape[1]))
    shared = {key: tensor for key, tensor in first.tensors.items() if key not in PER_ROW}
    if all(
        part.tensors.keys() == first.tensors.keys()
        and all(torch.equal(part.tensors[key], tensor) for key, tensor in shared.items())
        for part in parts
    ):
        rows = first.tensors.keys() - shared.keys()
        joined.tensors = shared | {key: torch.cat([p.tensors[key] for p in parts]) for key in rows}
        return joined, 0.0
    weight = torch.cat([decoded(part) for part in parts])
    joined.tensors = encode(first.format, weight)
    return joined, float((decoded(joined) - weight).norm() / weight.norm())
