"""Changes to a model that last only while it is calibrated."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.backends import mha


@contextmanager
def replaced(entries: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {key: entries[key] for key in changes if key in entries}
    try:
        entries.update(changes)
        yield
    finally:
        for key in changes.keys() - before.keys():
            entries.pop(key, None)
        entries.update(before)


@contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Each one's `forward` becomes `handler(module, forward, *args, **kwargs)`. Hooks still run."""
    with ExitStack() as stack:
        for module in modules:
            stub = partial(handler, module, module.forward)
            stack.enter_context(replaced(vars(module), {"forward": stub}))
        yield


@contextmanager
def lent_to(block: nn.Module, device: torch.device | None) -> Iterator[None]:
    """The block holds copies of its tensors on `device`, and then its very own again."""
    with ExitStack() as stack:
        for module in block.modules() if device else ():
            for held in (module._parameters, module._buffers):
                moved = {key: one.to(device) for key, one in held.items() if one is not None}
                stack.enter_context(replaced(held, moved))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no running statistics, no KV cache, and no fused path around the layers."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(replaced(vars(module), {"training": False}))
            settings = getattr(vars(module).get("config"), "__dict__", {})
            if settings.get("use_cache"):
                stack.enter_context(replaced(settings, {"use_cache": False}))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
