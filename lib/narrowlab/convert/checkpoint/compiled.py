"""A checkpoint is the same whether or not its model was compiled, whole or block by block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

WRAPPED = "_orig_mod"  # where `torch.compile` keeps the module, and so a part of its names


@contextmanager
def uncompiled(model: Any) -> Iterator[Any]:
    """`model` with every wrapper of `torch.compile` set aside."""
    owners = _inner(model).modules() if isinstance(model, nn.Module) else ()
    places = [
        (owner._modules, name, child)
        for owner in owners
        for name, child in owner._modules.items()
        if _inner(child) is not child
    ]
    for children, name, child in places:
        children[name] = _inner(child)
    try:
        yield _inner(model)
    finally:
        for children, name, child in places:
            children[name] = child


def _inner(module: Any) -> Any:
    return getattr(module, "_modules", {}).get(WRAPPED, module)
