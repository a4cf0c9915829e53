"""The specifications of a mixture of experts, and of a router's choice among them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import swizzle, unswizzle
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize.reference import quantize_tokens
from narrowlab.ops.scaled_gemm.reference import scaled_gemm
from narrowlab.ops.weight_only.reference import PackedWeight, activate, linear


class Gate(NamedTuple):
    """What comes between an expert's two products. gpt-oss's is "clamped", and has the numbers."""

    activation: str  # or "swiglu" or "geglu", whose gate rows come first
    alpha: float = 0.0
    limit: float = 0.0

    def __call__(self, u: Tensor) -> Tensor:
        if self.activation != "clamped":
            return activate(u, self.activation)
        gate, up = u[:, 0::2].clamp(max=self.limit), u[:, 1::2].clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + 1)


class Stack(NamedTuple):
    """One weight of every expert. Tokens that are narrower than it gain columns of zeros."""

    weight: PackedWeight | Matrix | Tensor  # (experts·N, K); a `Matrix` is int8, and rotated
    bias: Tensor | None = None  # (experts·N,)
    rotation: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        weight = self.weight
        return weight.codes.shape if isinstance(weight, Matrix) else weight.shape

    def part(self, expert: int, count: int) -> "Stack":
        """The rows of one of `count` experts."""
        (weight, bias, rotation), (rows, k) = self, self.shape
        n = rows // count
        own = slice(first := expert * n, first + n)
        if isinstance(weight, Matrix):
            weight = weight._replace(codes=weight.codes[own], scales=weight.scales[own])
        elif not isinstance(weight, PackedWeight):
            weight = weight[own]
        elif weight.block_scales is None:
            weight = PackedWeight(weight.codes[own], weight.scales[own])
        else:  # the swizzle has bands of 128 rows
            blocks = weight.block_scales[first - first % 128 : own.stop + -own.stop % 128]
            if n % 128:
                plain = unswizzle(blocks, first % 128 + n, k // nvfp4.BLOCK)
                blocks = swizzle(plain[first % 128 :])
            weight = PackedWeight(weight.codes[own], weight.scales, blocks)
        return Stack(weight, None if bias is None else bias[own], rotation)


class Mixture(NamedTuple):
    experts: int
    up: Stack  # with the gate's rows
    down: Stack
    gate: Gate


def product(x: Tensor, stack: Stack) -> Tensor:
    """x·Wᵀ + bias, in fp32."""
    weight, bias, rotation = stack
    if isinstance(weight, Matrix):
        return scaled_gemm(quantize_tokens(x, "int8", rotation), weight, bias, torch.float32)
    if isinstance(weight, PackedWeight):
        return linear(x.float(), weight, bias, None)
    return x.float() @ weight.float().T + (0 if bias is None else bias)


def routes(chosen: Tensor, count: int) -> Iterator[tuple[int, Any]]:
    """The experts that have tokens, each with their rows. A graph cannot ask, and takes all."""
    if chosen.is_meta or (chosen.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield from ((expert, slice(None)) for expert in range(count))
    else:
        for expert in sorted({*chosen.flatten().tolist()} & {*range(count)}):
            yield expert, (chosen == expert).any(1).nonzero()[:, 0]


def mix(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    mixture: Mixture,
    residual: Tensor | None = None,
    multiply: Callable[[Tensor, Stack], Tensor] = product,
) -> Tensor:
    """For each row of (M, H) `x`, its (M, k) `chosen` experts' outputs times their `shares`.

    The sum is in fp32, and the activations are rounded to the dtype of `x`. An index that is no
    expert's adds nothing.
    """
    count, up, down, gate = mixture

    def through(stack: Stack, expert: int, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, stack.shape[1] - x.shape[1]))
        return multiply(padded, stack.part(expert, count))

    y = x.new_zeros(x.shape, dtype=torch.float32)
    for expert, rows in routes(chosen, count):
        hidden, hits = gate(through(up, expert, x[rows])).to(x.dtype), chosen[rows] == expert
        share = shares[rows].float().where(hits, 0).sum(1, keepdim=True)
        y[rows] += (share * through(down, expert, hidden)).where(hits.any(1, keepdim=True), 0)
    return (y if residual is None else y.add_(residual)).to(x.dtype)


def choose(logits: Tensor, top_k: int, renormalizes: bool) -> list[Tensor]:
    """The indices of each row's `top_k` largest, the first among equals, and their softmax in fp32.

    That is over the chosen ones if it `renormalizes`, and else over all.
    """
    ordered, chosen = logits.float().sort(dim=1, descending=True, stable=True)
    shares = (ordered[:, :top_k] if renormalizes else ordered).softmax(1)
    return [chosen[:, :top_k], shares[:, :top_k]]
