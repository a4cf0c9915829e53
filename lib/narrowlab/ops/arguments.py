"""Checks that public ops make before any launch. `Entry` sees to devices, gradients and `out`."""

from typing import Any

import torch
from torch import Tensor

from narrowlab.runtime.plan import TENSORS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class BadArgument(ValueError, RuntimeError):
    """Also a `RuntimeError`, which is what torch's own layers raise."""


def expect(name: str, tensor: Any, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> None:
    """Raise unless `tensor` has `shape`, if that is given, and one of `dtypes`."""
    if not isinstance(tensor, TENSORS):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype in dtypes and (shape is None or tensor.shape == shape):
        return
    wanted, found = " or ".join(map(str, dtypes)), str(tensor.dtype)
    if shape is not None:
        wanted = f"{wanted} of shape {tuple(shape)}"
        found = f"{found} of shape {tuple(tensor.shape)}"
    raise BadArgument(f"{name} must be {wanted}, not {found}")


def expect_buffer(name: str, buffer: Tensor, like: Tensor) -> None:
    expect(name, buffer, like.shape, like.dtype)
    if not buffer.is_contiguous():
        raise BadArgument(f"{name} must be contiguous")


def expect_rows(taker: str, x: Tensor, k: int) -> None:
    if x.ndim == 0 or x.shape[-1] != k or not x.dtype.is_floating_point:
        found = f"{x.dtype} of shape {tuple(x.shape)}"
        raise BadArgument(f"{taker} takes floats of shape (..., {k}), got {found}")


def delivered(result: Tensor, out: Tensor | None, name: str = "out") -> Tensor:
    """For a result that PyTorch made."""
    if out is None:
        return result
    expect_buffer(name, out, result)
    if out.device != result.device:
        raise BadArgument(f"{name} is on {out.device}, but the result is on {result.device}")
    return out.copy_(result)


def needs_gradient(*tensors: Tensor | None) -> bool:
    for one in tensors:  # quicker than a generator
        if one is not None and one.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_gradient(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(f"{what} has no gradient; call it under torch.no_grad(), or detach")
