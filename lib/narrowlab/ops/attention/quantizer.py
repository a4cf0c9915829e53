"""Planning `csrc/attention_quantize.cu`."""

from typing import Any

from torch import Tensor

from narrowlab.ops.attention.reference import TILE, Quantized, query_factor
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel, type_name
from narrowlab.runtime.stand_in import ALIGNMENT


def quantize(
    plan: PlanBuilder,
    out: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    pv: str,
) -> None:
    made, width = Quantized(*out), q.shape[3]
    defines: dict[str, Any] = {"D": width, "FP8": pv == "fp8", "MASKED": mask is not None}
    defines |= {"IN_TYPE": type_name(q.dtype), "BF16": True}
    fields = "PqqqII" * 3 + "P" * (1 + len(made)) + "If"
    kernel = cuda_kernel(plan.target, "attention_quantize", fields, 2 * TILE, defines)
    sources = [field for one in (q, k, v) for field in _source(plan, one)]
    key_tiles = made.is_biased.numel()
    given = *sources, plan.dense(mask), *made, key_tiles, query_factor(scale, width)
    plan.launch(kernel, (2 * key_tiles + made.q_scales.numel() // TILE, 1), *given, strided=True)


def _source(plan: PlanBuilder, x: Tensor) -> tuple[Any, ...]:
    """It is read where it lies if each token is contiguous and aligned."""
    is_round = not any(step * x.itemsize % ALIGNMENT for step in x.stride()[:3])
    x = x if x.stride()[3] == 1 and is_round and plan.is_aligned(x) else plan.dense(x)
    return x, *(step * x.itemsize for step in x.stride()[:3]), *x.shape[1:3]
