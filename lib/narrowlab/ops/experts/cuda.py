"""Planning a mixture from the kernels of `ops/decoding`, and those of `csrc/experts_*.cu`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.decoding import Chain, Product, Routing, streamed, tiled
from narrowlab.ops.decoding.tiling import for_groups, group_tokens
from narrowlab.ops.dispatch import require
from narrowlab.ops.experts.reference import Mixture, Stack
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.projection import product
from narrowlab.ops.quantize import cuda as producers
from narrowlab.ops.scaled_gemm import packed
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import cuda_kernel, type_name

MOST_CHOICES = 16  # of a token, since a block has a warp for each
MOST_EXPERTS = 1024  # and a thread for each of these
Tokens = tuple[Tensor, Tensor | None]  # with their scales, if they are int8


def unsorted(
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    mixture: Mixture,
    residual: Tensor | None,
) -> None:
    """Two launches, in which each pair reads its expert by itself."""
    (m, top_k), (count, up, down, gate) = chosen.shape, mixture
    _require(x, chosen, mixture)
    routing = Routing("each", count, top_k, *plan.dense((chosen, shares)), gate=gate[1:])
    hidden = plan.empty((m * top_k, up.shape[0] // count // 2), x.dtype)
    first = _product(plan, hidden, _tokens(plan, x, up), up, routing)
    streamed(plan, first._replace(activation=gate.activation))
    last = _product(plan, y, _tokens(plan, hidden, down), down, routing._replace(kind="mixed"))
    streamed(plan, last._replace(chain=None if residual is None else Chain(residual=residual)))


def grouped(
    is_tiled: bool,
    plan: PlanBuilder,
    y: Tensor,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    mixture: Mixture,
    residual: Tensor | None,
) -> None:
    """The pairs are sorted, so that an expert is read once for each group of its tokens."""
    (m, top_k), (count, up, down, gate) = chosen.shape, mixture
    _require(x, chosen, mixture)
    pairs, mean = m * top_k, m * top_k / count
    size = group_tokens(plan.target, mean) if is_tiled else 8 if mean <= 4 else 32
    most = min(pairs, (pairs + count * (size - 1)) // size)
    require(not is_tiled or is_narrow(mixture), "needs narrow weights")
    # The copy engine is slow beyond a matrix, so the last group has whole rows to read.
    rows = pairs + size * (is_tiled and plan.target.capability == HOPPER)
    chosen, shares, residual = plan.dense((chosen, shares, residual))
    codes, scales = _tokens(plan, plan.dense(x), up)

    places, starts, groups = (
        plan.empty(one, torch.int32) for one in [(pairs,), (count,), (most, 4)]
    )
    given: Any = chosen, places, starts, groups, pairs, most
    _launch(plan, "sort", count, 1024, "PPPPII", *given, experts=count, tokens=size)
    tokens = (
        plan.empty((rows, codes.shape[1]), codes.dtype),
        None if scales is None else plan.empty((rows,), torch.float32),
    )
    given = codes, scales, chosen, starts, places, *tokens
    _by_token(plan, "spread", codes, *given, experts=count, top_k=top_k)

    routing = Routing("sorted", count, top_k, groups=groups, tokens=size, gate=gate[1:])

    def through(stack: Stack, tokens: Tokens, width: int, activation: str | None) -> Tensor:
        out = plan.empty((rows, width), x.dtype)
        one = _product(plan, out, tokens, stack, routing)._replace(activation=activation)
        if is_tiled:
            tiled(plan, one, for_groups(plan.target, one.weight.decoder, size))
        else:
            streamed(plan, one)
        return out

    hidden = through(up, tokens, up.shape[0] // count // 2, gate.activation)
    results = through(down, _tokens(plan, hidden, down), y.shape[1], None)
    types = {"out_type": type_name(y.dtype), "share_type": type_name(shares.dtype)}
    _by_token(plan, "sum", y, results, places, shares, residual, y, top_k=top_k, **types)


def choose(
    plan: PlanBuilder, out: list[Tensor], logits: Tensor, top_k: int, renormalizes: bool
) -> None:
    m, count = logits.shape
    require(count <= MOST_EXPERTS, f"takes at most {MOST_EXPERTS} experts")
    defines = {"experts": count, "top_k": top_k, "renormalizes": renormalizes}
    threads, kind = 32 * ceil_div(count, 32), type_name(logits.dtype)
    _launch(plan, "choose", m, threads, "PPP", logits, *out, **defines, logit_type=kind)


def is_narrow(mixture: Mixture) -> bool:
    return all(isinstance(stack.weight, tuple) for stack in (mixture.up, mixture.down))


def _require(x: Tensor, chosen: Tensor, mixture: Mixture) -> None:
    require(x.itemsize == 2, "needs bf16 or fp16 inputs")
    require(x.shape[1] % 8 == 0, "needs a width divisible by 8")
    require(chosen.shape[1] <= MOST_CHOICES, f"takes at most {MOST_CHOICES} experts a token")
    require(mixture.experts <= MOST_EXPERTS, f"takes at most {MOST_EXPERTS} experts")


def _tokens(plan: PlanBuilder, x: Tensor, stack: Stack) -> Tokens:
    """As `stack` takes them."""
    m, k = x.shape[0], stack.shape[1]
    if zeros := k - x.shape[1]:
        x = plan.call(functional.pad, x, (0, zeros), into=plan.empty((m, k), x.dtype))
    if not isinstance(stack.weight, Matrix):
        return x, None
    out = Matrix("int8", k, plan.empty((m, k), torch.int8), plan.empty((m,), torch.float32))
    producers.quantize_tokens(plan, out, x, "int8", stack.rotation)
    return out.codes, out.scales


def _product(
    plan: PlanBuilder, y: Tensor, tokens: Tokens, stack: Stack, routing: Routing
) -> Product:
    (x, scales), (weight, bias, _) = tokens, stack
    if isinstance(weight, Matrix):
        assert scales is not None
        made = packed.product(plan, y, Matrix("int8", weight.k, x, scales), weight, bias, y.dtype)
    else:
        weight = weight if isinstance(weight, tuple) else plan.cast(weight, y.dtype)
        made = product(plan, y, x, weight, bias)
    return made._replace(chain=Chain(), routing=routing)


def _by_token(plan: PlanBuilder, name: str, rows: Tensor, *given: Any, **defines: Any) -> None:
    """A block for each of `rows`, and a thread for each 16 bytes of it."""
    vectors = rows.shape[1] * rows.itemsize // 16
    threads = min(32 * ceil_div(vectors, 32), 256)
    defines |= {"vectors": vectors, "bf16": rows.dtype != torch.float16}
    _launch(plan, name, rows.shape[0], threads, "P" * len(given), *given, **defines)


def _launch(
    plan: PlanBuilder,
    name: str,
    blocks: int,
    threads: int,
    fields: str,
    *given: Any,
    **defines: Any,
) -> None:
    named = {"BF16": True, "THREADS": threads} | {key.upper(): one for key, one in defines.items()}
    kernel = cuda_kernel(plan.target, f"experts_{name}", fields, threads, named)
    plan.launch(kernel, (blocks, 1), *given)
