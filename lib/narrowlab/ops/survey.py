"""Which implementations work on a device, found by running each against its reference."""

from collections.abc import Iterator
from typing import Any

import torch

from narrowlab.numerics import sylvester
from narrowlab.ops import codebook, experts, projection, self_check, weight_only
from narrowlab.ops.attention import attend, quantize, step
from narrowlab.ops.attention.reference import Quantized
from narrowlab.ops.dispatch import NotApplicable, Op, trace
from narrowlab.ops.elementwise import modulation, residual, rope
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import produce, quantize_tokens, reference
from narrowlab.ops.quantize.spec import Operands, Spec
from narrowlab.ops.scaled_gemm import decode, gradient, joint, scaled_gemm
from narrowlab.results.wording import describe
from narrowlab.runtime.plan import replaced


def examples(x: torch.Tensor) -> dict[str, tuple[Op, *tuple[Any, ...]]]:
    """Every op, with arguments that are made from a square `x`."""
    k, dtype, few, heads = len(x), x.dtype, x[:4], x.view(2, -1, 4, 32)
    int8, fp8, fp4 = (reference.quantize_tokens(x, one, 1) for one in ("int8", "e4m3", "nvfp4"))
    packed = Matrix("packed", k, fp4.codes, int8.scales, bits=4)
    four = replaced(int8, torch.Tensor, lambda one: one[:4])
    w4, basis = weight_only.quantize(x, 4), sylvester.draw(k, x.device)
    indexed = codebook.CodebookWeight(fp4.codes.flatten(), x[0], x[1, :16].float(), 4, k, k)
    leveled = indexed._replace(centroids=int8.codes[0, :16], step=int8.scales[:1])
    turns = torch.view_as_complex(heads[:, :, 0].float().unflatten(-1, (-1, 2)))
    cache, new = x.view(2, 2, -1, 64), x[:2, :256].reshape(2, 1, 4, 64)
    extent = x.new_zeros(4, 4, dtype=torch.int32)
    past = step.Past(cache.clone(), cache.flip(0), extent[0, :2], extent[1, :1] + 99, extent[2:])
    token = new, new[:, :, :2], new[:, :, 2:], turns[:, None, :2].flatten(2)
    gated = projection.Around(x[0], 1e-5, "swiglu")
    qkv = *x[:, :192].reshape(3, 1, 2, -1, 64)[..., :100, :], None, 0.125, "fp8"
    tiles = Quantized(*[one.contiguous() for one in quantize.reference(*qkv)])
    chosen = torch.arange(8, device=x.device).view(4, 2) % 3
    up, down = weight_only.quantize(x[:256], 4), weight_only.quantize(x[:, :32].repeat(4, 1), 4)
    mixture = experts.Mixture(4, experts.Stack(up), experts.Stack(down), experts.Gate("swiglu"))
    adapted = joint.Layer(0, int8, x[0], [joint.Adapter(x[:8], x[:, :8], 0.05)])
    return {
        "rotate and quantize": (quantize_tokens, x, "int8", 256),
        "producer": (produce, x, Operands(), Spec("layer", 1e-5, "e4m3", 1, None, dtype)),
        "unpack integers": (decode.unpack, packed),
        "widen NVFP4": (decode.widen, fp4),
        "dequantize FP8": (decode.dequantize, fp8, dtype),
        "int8 GEMM": (scaled_gemm, int8, int8, x[0], dtype),
        "joined GEMMs with adapters": (joint.joint_gemm, [int8], [adapted] * 2, 256, dtype),
        "packed GEMM, few tokens": (scaled_gemm, four, packed, x[0], dtype),
        "FP8 GEMM": (scaled_gemm, fp8, fp8._replace(codes=fp8.codes.T), x[0], dtype),
        "NVFP4 GEMM": (scaled_gemm, fp4, fp4, x[0], dtype),
        "16-bit gradient": (gradient.float_gradient, x, int8, 256),
        "int8 gradient": (gradient.int8_gradient, x, int8, 256),
        "weight-only decode": (weight_only.dequantize, w4, dtype),
        "weight-only linear": (weight_only.linear, few, w4, x[0], None),
        "int4 linear": (weight_only.linear, few, weight_only.quantize(x, 4, 64), x[0], None),
        "codebook rotation": (codebook.rotate, x, *basis),
        "codebook activations": (codebook.quantize, x, *basis),
        "codebook decode": (codebook.decode, indexed, dtype),
        "codebook matmul": (codebook.linear, few, indexed, x[0]),
        "a4 matmul": (codebook.linear_int8, four, leveled, x[0], dtype),
        "six-way modulation": (modulation.op, x.view(-1, 2, k), x[:2], dtype),
        "gated residual": (residual.op, x[None], x[None], x[0], x[None], 1e-5),
        "norm and RoPE": (rope.op, heads, x[0, :32], turns, 1e-5),
        "joined projections": (projection.op, few, [(w4, None)] * 2, gated),
        "choice of experts": (experts.choose, x[:, :128], 8, True),
        "experts": (experts.mix, few, chosen, few[:, :2].contiguous(), mixture, None),
        "attention step": (step.op, *token, past, step.Heads(0.125)),
        "attention's quantizer": (quantize, *qkv),
        "8-bit attention": (attend, tiles, 100, False, dtype),
    }


def survey(device: torch.device) -> Iterator[tuple[str, str]]:
    """On a layer that is large enough for any kernel."""
    size, generator = 2048 if device.type == "cuda" else 256, torch.Generator().manual_seed(0)
    x = torch.randn(size, size, generator=generator).to(device, torch.bfloat16)
    for title, (op, *arguments) in examples(x).items():
        for impl in op.impls.values():
            if impl.device in ("cuda", device.type):
                yield f"{title}, {impl.name}", _verdict(op, impl.name, arguments)


def _verdict(op: Op, impl: str, arguments: list[Any]) -> str:
    try:
        with trace() as ran:
            self_check.compare(op(*arguments, impl=impl), op.expected(*arguments))
    except NotApplicable as error:
        return f"no: it {error.reason}"
    except Exception as error:
        return f"no: {describe(error)}"
    return "works, emulated" if ran.emulated else "works"
