"""What the kernels of `csrc/weight_only_*.cu` take. They are compiled for each layer's shape."""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import Kernel, TensorMap, cuda_kernel, type_name
from narrowlab.runtime.plan import Launch
from narrowlab.runtime.target import Target

ARGUMENTS, LINK, ROUTING = "PPPPPPPPPi", "PPf", "PPPI"  # the fields of those structs
# These wait for all before them and touch no weight, so the next kernel can read one beside them.
PREPARE_TOKENS = ("producers", "codebook_rotate")


class Decoder(NamedTuple):
    """Which of `csrc/decoder_*.cuh` reads a weight, and its constants."""

    name: Literal["nvfp4", "int4", "int8", "codebook", "packed", "dense"]
    bits: int
    k: int
    is_integer: bool = False  # it gives int8, and else 16-bit floats
    group: int = 0  # the columns that share a scale
    offset: int = 0
    is_ternary: bool = False

    @property
    def run(self) -> int:
        """The columns that a thread loads at once."""
        return 128 // self.bits if self.bits >= 8 else 32

    @property
    def operand_bytes(self) -> int:
        return 1 if self.is_integer else 2

    @property
    def table_bytes(self) -> int:
        return 128 << self.bits * (2 if self.bits <= 4 else 1) if self.name == "codebook" else 0

    def defines(self) -> dict[str, Any]:
        keys = "BITS", "K", "INTEGER", "GROUP", "OFFSET", "TERNARY"
        return {"DECODER": f"FROM_{self.name.upper()}"} | dict(zip(keys, self[1:], strict=True))


class Coded(NamedTuple):
    """A weight's tensors, by their part in the kernels."""

    decoder: Decoder
    codes: Tensor
    group_scales: Tensor | None = None
    row_scales: Tensor | None = None
    centroids: Tensor | None = None
    scale: Tensor | None = None


class Chain(NamedTuple):
    """What `csrc/weight_only_chain.cuh` adds to a product."""

    joined: tuple["Product", ...] = ()  # of the same tokens and decoder; if gated, the up rows
    gains: Tensor | None = None  # of an RMSNorm
    residual: Tensor | None = None
    eps: float = 0.0


class Routing(NamedTuple):
    """What `csrc/weight_only_routing.cuh` adds to a product."""

    kind: Literal["sorted", "each", "mixed"]
    experts: int
    top_k: int
    chosen: Tensor | None = None
    shares: Tensor | None = None
    groups: Tensor | None = None  # if sorted
    tokens: int = 2  # that a group has room for
    gate: tuple[Any, ...] = ()  # the alpha and limit of a clamped one

    def count(self, m: int) -> int:
        """Of the groups, for `m` rows of y."""
        return m if self.groups is None else self.groups.shape[0]

    def defines(self, activation: str | None) -> dict[str, Any]:
        shares = type_name(None if self.shares is None else self.shares.dtype)
        defines = {"routing": self.kind.upper(), "experts": self.experts, "top_k": self.top_k}
        if activation == "clamped":
            defines["gate_alpha"], defines["gate_limit"] = (repr(min(x, 1e38)) for x in self.gate)
        return defines | {"share_type": shares}


class Product(NamedTuple):
    """y = act(x·weightᵀ + bias). With no `x`, y is the decoded weight."""

    y: Tensor
    x: Tensor | None
    weight: Coded
    bias: Tensor | None = None
    activation: str | None = None
    token_scales: Tensor | None = None  # of int8 tokens
    chain: Chain | None = None
    routing: Routing | None = None

    @property
    def parts(self) -> tuple["Product", ...]:
        return self, *(self.chain.joined if self.chain else ())

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu", "clamped")

    def require_runs(self) -> None:
        decoder = self.weight.decoder
        require(decoder.is_integer or self.y.itemsize == 2, "needs bf16 or fp16 inputs")
        require(self.y.dtype in FLOATS, f"does not take {self.y.dtype}")
        require(decoder.k % decoder.run == 0, f"needs K divisible by {decoder.run}")


def follows_tokens(plan: PlanBuilder) -> bool:
    last = plan.steps[-1][0] if plan.steps else None
    return type(last) is Launch and last.kernel.name in PREPARE_TOKENS


def _is_beside(plan: PlanBuilder, product: Product) -> bool:
    """Whether it may read its weights, and any routing, before the kernel before it has ended."""
    if not product.chain:
        # Off Hopper a self-check parts them in the first call, which would build two kernels.
        return plan.target.capability == HOPPER and follows_tokens(plan)
    if not plan.steps:
        return not product.routing  # which an earlier plan may still be writing
    return type(plan.steps[-1][0]) is Launch  # and so not a copy


def launch(
    plan: PlanBuilder,
    name: str,
    product: Product,
    grid: tuple[int, int],
    threads: int,
    shared_bytes: int = 0,
    box_rows: int = 0,  # if the copy engine brings x
    **tuning: Any,
) -> None:
    y, x, weight, bias, activation, _, chain, routing = product
    m = 0 if x is None else y.shape[0]
    given, widths = list[Any](), list[int]()
    for part in product.parts:
        tensors: list[Any] = [part.x, part.token_scales, *part.weight[1:], part.bias]
        given += [one if one is None or one.is_dense else plan.dense(one) for one in tensors]
        given += part.y, m
        widths.append(part.y.shape[0 if x is None else 1])
    given += plan.dense((chain.gains, chain.residual, chain.eps)) if chain else (None, None, 0.0)
    links = (True, chain.gains is not None, chain.residual is not None) if chain else (False,) * 3
    options = *links, _is_beside(plan, product)
    fields = "T" * bool(box_rows) + ARGUMENTS * len(widths) + LINK
    if routing:
        given += routing.groups, routing.chosen, routing.shares, routing.count(m)
        fields, tuning = fields + ROUTING, tuning | routing.defines(activation)
    dtypes = [one if one is None else one.dtype for one in (y, weight.row_scales, bias)]
    problem = weight.decoder, tuple(widths), activation, options, *dtypes
    shape = fields, threads, shared_bytes, m > 0
    kernel = _kernel(plan.target, name, problem, shape, **tuning)
    plan.launch(kernel, grid, *([TensorMap(given[0], box_rows)] if box_rows else []), *given)


@cache
def _kernel(
    target: Target, name: str, problem: tuple[Any, ...], shape: tuple[Any, ...], **tuning: Any
) -> Kernel:
    (decoder, widths, activation, options, *dtypes), (fields, threads, *rest) = problem, shape
    types = dict(zip(("OUT_TYPE", "SCALE_TYPE", "BIAS_TYPE"), map(type_name, dtypes), strict=True))
    defines = {
        "N": widths[0],
        "ROUTING": 0,
        "WEIGHTS": len(widths),
        "WIDTHS": ",".join(map(str, widths)),
        "ACTIVATION": (activation or "none").upper(),
        "BF16": dtypes[0] != torch.float16,
    }
    defines |= dict(zip(("CHAINED", "NORM", "RESIDUAL", "BESIDE"), options, strict=True))
    defines |= decoder.defines() | types | {key.upper(): value for key, value in tuning.items()}
    return cuda_kernel(target, f"weight_only_{name}", fields, threads, defines, *rest)
