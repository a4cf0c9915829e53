"""Each producer twice: as a chain of plain PyTorch operations, and as our one op."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab import ops
from narrowlab.bench import layers
from narrowlab.formats.registry import resolve
from narrowlab.numerics import hadamard
from narrowlab.numerics.swizzle import swizzle
from narrowlab.studies.adaln.parameters import CHUNKS, LAYERS, Parameters, Problem

SHIFT, SCALE = 0, 1  # their chunks of a table
ACT_SCALE = 0.025
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class Producer(nn.Module):
    """Holds every input but x. Calling it runs the chain."""

    scale: Tensor | None
    shift: Tensor | None
    temb: Tensor | None
    table: Tensor | None
    act_scale: Tensor | None
    rotation: Tensor

    def __init__(self, parameters: Parameters, problem: Problem) -> None:
        super().__init__()
        (self.name, rows, dim), device = problem, parameters.torch_device
        self.out_format, self.dtype = problem.out_format, parameters.torch_dtype
        generator = torch.Generator(device).manual_seed(parameters.seed + 1)

        def draw(name: str, exists: bool, *shape: int, dtype: torch.dtype = self.dtype) -> None:
            values = (
                0.08 * torch.randn(shape, device=device, generator=generator) if exists else None
            )
            self.register_buffer(name, None if values is None else values.to(dtype))

        draw("scale", self.name.startswith("adaln"), dim)
        draw("shift", self.name.startswith("adaln"), dim)
        draw("temb", self.name.startswith("table"), rows, CHUNKS, dim)
        draw("table", self.name.startswith(("table", "six")), CHUNKS, dim, dtype=torch.float32)
        is_fp8 = self.out_format == "fp8"
        self.register_buffer(
            "act_scale", torch.full((1,), ACT_SCALE, device=device) if is_fp8 else None
        )
        self.rotation = hadamard.matrix(hadamard.block_size(dim), self.dtype, device)
        self.layers = nn.ModuleList()
        for _ in range(LAYERS.get(self.name, 0)):
            weight = 0.02 * torch.randn(dim, dim, device=device, generator=generator)
            self.layers.append(layers.frozen_linear(weight.to(self.dtype)))
        layers.convert_all(self.layers, resolve("convrot8"))

    def bytes_read(self) -> int:
        """Beside x. Two of a table's chunks are read, unless all six are split."""
        share = 1 if self.name == "six_way" else 2 / CHUNKS
        return sum(
            int(one.nbytes * (share if name in ("temb", "table") else 1))
            for name, one in self.named_buffers()
        )

    def arguments(self, x: Tensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The op and what it takes."""
        if self.name == "six_way":
            return ops.split_modulation, (x, self.table), {"dtype": self.dtype}
        terms: tuple[Any, ...] = self.scale, self.shift
        if self.temb is not None and self.table is not None:
            terms = tuple(ops.FromTable(self.temb, self.table, index) for index in (SCALE, SHIFT))
        return ops.adaln, (x, *terms), {"out_format": self.out_format, "act_scale": self.act_scale}

    def modulated(self, x: Tensor) -> Tensor:
        """In fp32."""
        if self.name == "six_way":
            return (x + self.get_buffer("table")).movedim(1, 0)
        normed = functional.layer_norm(x.float(), x.shape[-1:])
        if self.temb is not None and self.table is not None:
            scale, shift = (self.temb[:, index] + self.table[index] for index in (SCALE, SHIFT))
            return normed * (1 + scale) + shift
        if self.scale is None or self.shift is None:
            return normed
        return normed * (1 + self.scale.float()) + self.shift

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.name == "six_way":
            return [
                chunk.to(self.dtype, memory_format=torch.contiguous_format)
                for chunk in self.modulated(x)
            ]
        values = self.modulated(x).to(self.dtype)
        if self.layers:
            return [layer(values) for layer in self.layers]
        if self.act_scale is not None:
            return [
                (values.float() * (1 / self.act_scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
            ]
        if self.out_format == "rotated_int8":
            return _int8(
                (values.view(-1, len(self.rotation)) @ self.rotation).view(x.shape).float()
            )
        return _nvfp4(values.float()) if self.out_format else [values]

    def as_activations(self, parts: list[Tensor]) -> ops.Activations:
        """What the chain made, as the op would hold it."""
        assert self.out_format is not None
        codes, ones = parts[0], parts[0].new_ones(len(parts[0]), dtype=torch.float32)
        if self.act_scale is not None:
            return ops.Activations(
                codes.view(torch.uint8), ones * self.act_scale, None, "fp8", self.dtype
            )
        scales, blocks = (ones, parts[1]) if self.out_format == "nvfp4" else (parts[1], None)
        return ops.Activations(codes, scales, blocks, self.out_format, self.dtype)


def _int8(values: Tensor) -> list[Tensor]:
    scales = values.abs().amax(1) / 127
    return [(values / scales[:, None]).round().to(torch.int8), scales]


def _nvfp4(values: Tensor) -> list[Tensor]:
    blocks = values.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    scaled = (blocks / scales.float().clamp(min=2**-9)[..., None]).flatten(1)
    nibbles, magnitudes = (scaled < 0).to(torch.uint8) * 8, scaled.abs()
    for midpoint in E2M1_MIDPOINTS:
        nibbles = nibbles + (magnitudes > midpoint)
    return [nibbles[:, 0::2] + nibbles[:, 1::2] * 16, swizzle(scales.view(torch.uint8))]
