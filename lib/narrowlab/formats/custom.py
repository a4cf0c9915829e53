"""A researcher's own format, checked and given the defaults of `Format`."""

from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Shape, Tensors

LIVE: WeakValueDictionary[str, "Custom"] = WeakValueDictionary()  # by handle


class Custom(Format):
    """Wraps any object with `name`, `quantize` and `dequantize`.

    `linear` and `why_not` are optional.
    """

    def __init__(self, definition: Any) -> None:
        if isinstance(definition, type):
            definition = definition()
        methods = ("quantize", "dequantize")
        missing = [name for name in methods if not callable(getattr(definition, name, None))]
        self.name = getattr(definition, "name", "")
        if not (isinstance(self.name, str) and self.name):
            missing.insert(0, "name")
        if missing:
            raise ValueError(
                "a format is a name, or an object with name, quantize(weight) and "
                f"dequantize(tensors, shape); {definition!r} lacks {', '.join(missing)}"
            )
        self.definition = definition
        self._handle = f"{self.name}#{id(self):x}"
        LIVE[self._handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Custom, (self.definition,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def is_like(self, other: Format) -> bool:
        """Whether `other` has the same class and settings, as when a cell makes both in turn."""
        ours, theirs = self.definition, getattr(other, "definition", None)
        settings = {repr(getattr(one, "__dict__", one)) for one in (ours, theirs)}
        return type(ours) is type(theirs) and len(settings) == 1

    @property
    def handle(self) -> str:
        return self._handle

    @property
    def has_linear(self) -> bool:
        return getattr(self.definition, "linear", None) is not None

    @property
    def operand_bits(self) -> int:
        return 4 if self.has_linear else 16  # unknown, so assume the most favourable

    def why_not(self, shape: Shape) -> str | None:
        ask = getattr(self.definition, "why_not", None)
        reason = ask(torch.Size(shape)) if ask else None
        return str(reason) if reason else None

    def quantize(self, weight: Tensor) -> Tensors:
        # The copy lets a definition work in place, and keeps the layer whole if it then fails.
        tensors = self.definition.quantize(weight.clone(memory_format=torch.contiguous_format))
        named = isinstance(tensors, dict) and all(str(key).isidentifier() for key in tensors)
        if not (named and tensors and all(isinstance(part, Tensor) for part in tensors.values())):
            raise TypeError(f"{self.name}.quantize must return a dict from plain names to tensors")
        return {key: part.detach().to(weight.device) for key, part in tensors.items()}

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        weight = self.definition.dequantize(tensors, torch.Size(shape))
        return self._checked("dequantize", weight, shape)

    def linear(self, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape) -> Tensor:
        if not self.has_linear:
            return super().linear(x, tensors, bias, shape)
        y = self.definition.linear(x, tensors, None if bias is None else bias.to(x.dtype))
        return self._checked("linear", y, (len(x), shape[0])).to(x.dtype).contiguous()

    def _checked(self, method: str, value: Any, shape: tuple[int, int]) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{self.name}.{method} must return a {shape} tensor, not {found}")
        return value
