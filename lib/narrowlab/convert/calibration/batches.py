"""What a user gives as `calibration`, as the arguments of calls to the model."""

import inspect
import os
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def calls_of(model: nn.Module, calibration: Any) -> list[Call]:
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, Iterable) and not isinstance(calibration, str | bytes | nn.Module):
        calls = [copied(_as_call(batch)) for batch in calibration]  # a loader may reuse its memory
    elif callable(calibration) and not isinstance(calibration, nn.Module):
        calls = _recorded(model, calibration)
    else:
        raise _not_a_batch(calibration)
    if not calls:
        raise ValueError("calibration has no batches; an iterator can be used only once")
    for index, call in enumerate(calls):
        if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves(call)):
            raise ValueError(f"calibration batch {index} holds NaN; nothing was converted")
    return calls


def copied(call: Call, device: torch.device | None = None) -> Call:
    """A call may change its arguments: a tensor in place, or a KV cache."""
    copies: dict[int, Any] = {}  # so that an argument given twice is still one object

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if callable(leaf) or isinstance(leaf, torch.Generator) else deepcopy(leaf)
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().to(device or leaf.device, copy=True)
        return copies[id(leaf)]

    return tree_map(copy, call)


def _as_call(batch: Any) -> Call:
    if isinstance(batch, Call):
        call = batch
    elif isinstance(batch, Mapping):
        call = Call((), dict(batch))
    else:
        call = Call(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(call)):
        raise _not_a_batch(batch)
    return call


def _not_a_batch(value: Any) -> TypeError:
    is_container = isinstance(value, Mapping | list | tuple)
    is_text = is_container or isinstance(value, str | os.PathLike)
    return TypeError(
        "calibration takes batches, each a tensor or a tuple or dict of tensors, or a function "
        f"that runs the model; got {type(value).__name__}"
        + " with no tensor in it" * is_container
        + '; tokenize text first, with return_tensors="pt"' * is_text
    )


def _recorded(model: nn.Module, function: Any) -> list[Call]:
    calls: list[Call] = []

    def record(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(copied(Call(args, kwargs)))

    try:
        inspect.signature(function).bind()
        arguments = []
    except TypeError:
        arguments = [model]
    with model.register_forward_pre_hook(record, with_kwargs=True, prepend=True):
        function(*arguments)
    if not calls:
        raise ValueError(f"the calibration function never called this {type(model).__name__}")
    return calls
