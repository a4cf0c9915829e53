"""Replacing a method of one module, where its library offers no hook."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class Override:
    """`function`, bound to `module`.

    The reference is weak, since a cycle would keep a deleted model on the GPU until the next
    collection. A copy or a pickle of the module is bound to itself.
    """

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.module, self.name, self.function = weakref.ref(module), name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self.module(), self.name, self.function)

    @property
    def __signature__(self) -> inspect.Signature:
        """A pipeline looks here for the options that it may pass."""
        module = self.module()
        return inspect.signature(getattr(type(module), self.name).__get__(module))


def override(module: nn.Module, wanted: bool, **functions: Callable[..., Any]) -> None:
    """Override those of the methods that `module` has or, unless `wanted`, give them back."""
    for name, function in functions.items():
        if wanted and hasattr(type(module), name):
            vars(module).setdefault(name, Override(module, name, function))
        elif isinstance(vars(module).get(name), Override):
            del vars(module)[name]
