"""What works on this device, found by running it."""

from collections.abc import Iterator
from typing import Any

import torch

from narrowlab.bench import layers
from narrowlab.bench.environment import environment
from narrowlab.bench.runner import Skipped, Wrong
from narrowlab.formats.codebook import Codebook, CodebookA4
from narrowlab.formats.libraries import Library
from narrowlab.formats.registry import BF16, BY_NAME
from narrowlab.numerics import sylvester
from narrowlab.ops import codebook, decode, gemm, gradient, nvfp4_gemm, shuffle, tokens, weight_only
from narrowlab.ops.dispatch import Op
from narrowlab.ops.int8_linear import int8_linear
from narrowlab.ops.producers import produce
from narrowlab.ops.producers.recipe import Operands, Recipe
from narrowlab.results.wording import describe

Line = tuple[str, str]


def examine(device: torch.device, build: bool) -> Iterator[tuple[str, Iterator[Line]]]:
    """Headings, each with its lines, which are computed as they are read."""
    facts = environment(device)
    yield "Device", iter([(str(device), facts["device"])])
    yield "Versions", iter(facts["versions"].items())
    yield "Features", iter(facts["features"].items())
    yield "Kernels", _kernels(device)
    yield "Formats", _formats(device, build)


def _kernels(device: torch.device) -> Iterator[Line]:
    """Each on a layer that is large enough for any of them."""
    size = 2048 if device.type == "cuda" else 256
    x = layers.gaussian_case(size, size, 1, seed=0)[1].to(device, torch.bfloat16)
    int8, fp8, fp4 = (tokens.quantize_tokens(x, grid, 256) for grid in ("int8", "e4m3", "nvfp4"))
    w4 = weight_only.quantize(x, 4)
    basis, shape = sylvester.draw(size, device), (size, size)
    packed, norm = (fp4.codes, None, 4, fp4.scales), Recipe("layer", 1e-5, None, 1, None, x.dtype)
    few = int8.codes[:4], int8.scales[:4]
    indexed, leveled = (
        format.weight(format.quantize(x), shape) for format in (Codebook("", 4), CodebookA4("", 4))
    )
    calls: list[tuple[str, Op[Any], tuple[Any, ...]]] = [
        ("rotate and quantize", tokens.quantize_tokens, (x, "int8", 256)),
        ("unpack integers", decode.unpack_ints, (fp4.codes, None, 4)),
        ("unpack NVFP4", decode.unpack_nvfp4, (fp4.codes, fp4.block_scales)),
        ("int8 GEMM", gemm.scaled_gemm, (*int8[:2], *int8[:2], None, x.dtype)),
        ("int8 layer, few tokens", int8_linear, (x[:4], "int8", 256, *packed, None)),
        ("int8 layer", int8_linear, (x, "int8", 256, *packed, None)),
        ("16-bit gradient", gradient.float_gradient, (x, *int8[:2], 256)),
        ("int8 gradient", gradient.int8_gradient, (x, *int8[:2], 256)),
        ("producer", produce, (x, Operands(), norm, (torch.empty_like(x),))),
        ("FP8 GEMM", gemm.scaled_gemm, (*fp8[:2], *fp8[:2], None, x.dtype)),
        ("NVFP4 GEMM", nvfp4_gemm.nvfp4_gemm, (*fp4, *fp4, None, x.dtype)),
        ("weight-only linear", weight_only.linear, (x[:4], w4, None, None, None)),
        ("codebook rotation", shuffle.rotate, (x, *basis)),
        ("codebook activations", shuffle.quantize, (x, *basis)),
        ("codebook decode", codebook.decode, (torch.empty_like(x), indexed)),
        ("codebook matmul", codebook.linear, (x[:4], indexed, None, None)),
        ("a4 matmul", codebook.linear_int8, (*few, leveled, None, x.dtype)),
    ]
    for title, op, arguments in calls:
        for impl in op.impls:
            if impl.device == "cpu" and device.type != "cpu":
                continue
            reason = op.why_not(impl, *arguments) or op.self_check(impl, arguments)
            yield f"{title}, {impl.name}", f"no: it {reason}" if reason else "works"


def _formats(device: torch.device, build: bool) -> Iterator[Line]:
    weight, x = (part.to(device, torch.bfloat16) for part in layers.gaussian_case(128, 256, 256, 0))
    dense = layers.frozen_linear(weight)
    for name, format in BY_NAME.items():
        if format is BF16:
            continue
        if isinstance(format, Library) and format.builds_on(device) and not build:
            yield name, "not tried: it first compiles an extension; pass --build"
            continue
        try:
            checked = layers.LayerCheck(dense, layers.converted(dense, format), format).inference(x)
        except (Skipped, Wrong) as error:
            yield name, f"no: {error}"
        except Exception as error:
            yield name, f"no: {describe(error)}"
        else:
            yield name, f"works{', emulated' * checked.emulated} ({checked.impl})"
