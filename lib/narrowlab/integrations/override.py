"""Replacing a method of one module, where its library offers no hook."""

import inspect
import weakref
from collections.abc import Callable
from copy import copy
from typing import Any

from torch import nn


class Override:
    """`function`, bound to `module`.

    The reference is weak, since a cycle would keep a deleted model on the GPU until the next
    collection. A copy or a pickle of the module is bound to itself.
    """

    keeps: nn.Module | None = None

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.module, self.name, self.function = weakref.ref(module), name, function
        if not isinstance(inspect.getattr_static(type(module), name), _Binder):
            setattr(type(module), name, _Binder(type(module), name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self.module(), self.name, self.function)

    @property
    def __signature__(self) -> inspect.Signature:
        """A pipeline looks here for the options that it may pass."""
        module = self.module()
        return inspect.signature(getattr(type(module), self.name).__get__(module))


class _Binder:
    """Stands in the module's class, so that a method that has been looked up keeps its module.

    In `load().save_pretrained(folder)` nothing else does. Other modules get the class's own method.
    """

    def __init__(self, kind: type, name: str) -> None:
        self.kind, self.name, self.own = kind, name, vars(kind).get(name)

    def __get__(self, module: Any, kind: Any = None) -> Any:
        is_first = module is not None and inspect.getattr_static(kind, self.name) is self
        if is_first and self.name in vars(module):  # and so not asked through `super()`
            if isinstance(found := vars(module)[self.name], Override):
                found = copy(found)
                found.keeps = module
            return found
        if self.own is not None:
            return self.own.__get__(module, kind)
        return getattr(super(self.kind, kind if module is None else module), self.name)

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self.name]


def override(module: nn.Module, wanted: bool, **functions: Callable[..., Any]) -> None:
    """Override those of the methods that `module` has or, unless `wanted`, give them back."""
    for name, function in functions.items():
        if wanted and hasattr(type(module), name):
            vars(module).setdefault(name, Override(module, name, function))
        elif isinstance(vars(module).get(name), Override):
            del vars(module)[name]
