"""8-bit attention, as two ops: one pass that quantizes, and the attention itself.

`step` is another kind: it serves one new token of each sequence, over a 16-bit cache.
"""

from typing import Any

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.attention import quantizer, reference, wgmma
from narrowlab.ops.attention.reference import PV_TYPES, TILE, Quantized
from narrowlab.ops.dispatch import Impl, Op, in_triton
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.plan import replaced


def _empty_quantized(
    plan: PlanBuilder, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, pv: str
) -> list[Tensor]:
    width, tiles = q.shape[3], (*k.shape[:2], ceil_div(k.shape[2], TILE))
    queries, keys = ((*x.shape[:2], ceil_div(x.shape[2], TILE) * TILE) for x in (q, k))
    fields = Quantized(
        q=plan.empty((*queries, width), torch.int8),
        q_scales=plan.empty(queries, torch.float32),
        k=plan.empty((*keys, width), torch.int8),
        k_scales=plan.empty((*tiles, 4), torch.float32),
        biases=plan.empty(keys, torch.float32),
        is_biased=plan.empty(tiles, torch.uint8),
        v=plan.empty((*tiles, width, TILE), PV_TYPES[pv]),
        v_exponents=plan.empty(tiles, torch.float32),
    )
    return list(fields)


def _empty_result(
    plan: PlanBuilder, given: Quantized, length: int, is_causal: bool, dtype: torch.dtype
) -> Tensor:
    batch, heads, _, width = given.q.shape
    return plan.empty((batch, length, heads, width), dtype)


def _first_head(*arguments: Any) -> tuple[Any, ...]:
    return replaced(arguments, Tensor, lambda one: one[:1, :1])


quantize = Op(
    "attention_quantize",
    reference.quantize,
    _empty_quantized,
    Impl("cuda", quantizer.quantize),
    sample=_first_head,
)
attend = Op(
    "attention",
    reference.attend,
    _empty_result,
    Impl("cuda_wgmma", wgmma.attend),
    Impl("triton", in_triton(f"{__package__}.triton_attend:attend")),
    Impl("triton_emulated", in_triton(f"{__package__}.triton_attend:emulate"), emulated=True),
    sample=lambda given, length, *rest: _first_head(given, min(length, 2 * TILE), *rest),
    arithmetic=True,
)
