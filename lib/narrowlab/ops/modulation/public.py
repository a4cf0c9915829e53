"""Six-way modulation as users call it."""

from operator import itemgetter

import torch
from torch import Tensor

from narrowlab.ops.arguments import expect, expect_apart, expect_floats, refuse_gradient
from narrowlab.ops.modulation import add_table, cuda
from narrowlab.ops.opaque import register
from narrowlab.ops.shortcuts import Launched, Shortcuts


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
    return _shortcuts.run((parameters, table), (dtype, impl), out)


def _checked(
    inputs: tuple[Tensor, Tensor], options: tuple[torch.dtype, str], out: Tensor | None
) -> tuple[Tensor, Launched | None]:
    (parameters, table), (dtype, impl) = inputs, options
    expect_floats("parameters", parameters, parameters)
    expect_floats("table", table, parameters)
    if table.ndim != 2 or parameters.shape[-2:] != table.shape:
        raise ValueError(
            "parameters must have shape (..., chunks, D) and the table (chunks, D), "
            f"not {tuple(parameters.shape)} and {tuple(table.shape)}"
        )
    if not dtype.is_floating_point:
        raise ValueError(f"dtype must be a float type, not {dtype}")
    refuse_gradient("split_modulation", parameters, table)
    if out is not None:
        expect("out", out, _shape(parameters), dtype, parameters.device)
        expect_apart("out", out, "parameters", parameters)
        refuse_gradient("split_modulation", out)
    if torch.compiler.is_compiling():
        result = torch.ops.narrowlab.modulation(parameters, table, dtype, impl)
        return result if out is None else out.copy_(result), None
    out = _fill(parameters, table, _empty(parameters, table, dtype) if out is None else out, impl)
    if out.numel() and impl != "reference" and add_table.choose(*inputs, out).name == "cuda":
        return out, Launched(*cuda.prepare(*inputs, out), [out], itemgetter(0))
    return out, None


_shortcuts = Shortcuts(_checked)


def _shape(parameters: Tensor) -> tuple[int, ...]:
    *leading, chunks, d = parameters.shape
    return chunks, *leading, d


def _empty(parameters: Tensor, table: Tensor, dtype: torch.dtype, impl: str = "auto") -> Tensor:
    return parameters.new_empty(_shape(parameters), dtype=dtype)


def _fill(parameters: Tensor, table: Tensor, out: Tensor, impl: str) -> Tensor:
    return add_table(parameters, table, out, impl=impl) if out.numel() else out


def _opaque(parameters: Tensor, table: Tensor, dtype: torch.dtype, impl: str) -> Tensor:
    return _fill(parameters, table, _empty(parameters, table, dtype), impl)


register("modulation", _opaque, _empty)
