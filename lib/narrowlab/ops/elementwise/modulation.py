"""Six-way modulation: each chunk of the parameters plus its row of a table, as its own tensor."""

import math

import torch
from torch import Tensor

from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS, expect
from narrowlab.ops.dispatch import Impl, Op, require
from narrowlab.ops.entry import Entry
from narrowlab.ops.self_check import ROWS
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import cuda_kernel, type_name

MOST_THREADS = 512


def split_modulation(
    parameters: Tensor,
    table: Tensor,
    *,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    impl: str = "auto",
) -> Tensor:
    """parameters (..., chunks, D) + table (chunks, D), in fp32, rounded once to `dtype`.

    The result is (chunks, ..., D), and so unpacks into contiguous tensors: `a, b, c, d, e, f = …`.
    """
    return _entry(parameters, table, dtype, impl, out=out)


def reference(parameters: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return (parameters.float() + table.float()).movedim(-2, 0).to(dtype)


def _plan(
    plan: PlanBuilder, parameters: Tensor, table: Tensor, dtype: torch.dtype, impl: str
) -> Tensor:
    expect("parameters", parameters, None, *FLOATS)
    expect("table", table, None, *FLOATS)
    if table.ndim != 2 or parameters.shape[-2:] != table.shape:
        raise ValueError(
            "parameters must have shape (..., chunks, D) and the table (chunks, D), "
            f"not {tuple(parameters.shape)} and {tuple(table.shape)}"
        )
    if not dtype.is_floating_point:
        raise ValueError(f"dtype must be a float type, not {dtype}")
    rows = plan.reshape(parameters, math.prod(parameters.shape[:-2]), *table.shape)
    return plan.reshape(op.plan(plan, rows, table, dtype, impl=impl), *_shape(parameters))


def _plan_cuda(
    plan: PlanBuilder, y: Tensor, parameters: Tensor, table: Tensor, dtype: torch.dtype
) -> None:
    require(dtype.itemsize == 2, "needs a 16-bit output")
    chunks, rows, d = y.shape
    threads = 32 * ceil_div(d, 256 * ceil_div(d, 8 * MOST_THREADS))
    types = {"PARAMETERS_TYPE": type_name(parameters.dtype), "TABLE_TYPE": type_name(table.dtype)}
    sizes = {
        "D": d,
        "CHUNKS": chunks,
        "THREADS": threads,
        "DEPTH": 1,
        "BF16": dtype == torch.bfloat16,
    }
    kernel = cuda_kernel(plan.target, "modulation", "PPPQ", threads, types | sizes)
    plan.launch(kernel, (rows * chunks * ceil_div(d, 8 * threads), 1), parameters, table, y, rows)


def _shape(parameters: Tensor) -> tuple[int, ...]:
    *leading, chunks, d = parameters.shape
    return chunks, *leading, d


op = Op(
    "modulation",
    reference,
    lambda plan, parameters, _, dtype: plan.empty(_shape(parameters), dtype),
    Impl("cuda", _plan_cuda),
    sample=lambda parameters, *rest: (parameters[:ROWS], *rest),
)
_entry = Entry(
    "split_modulation", _plan, lambda x, _, dtype, impl: x.new_empty(_shape(x), dtype=dtype)
)
