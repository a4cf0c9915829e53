"""quanto returns new modules. This lets a layer become one, keeping its identity and its hooks."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Self

import torch
from optimum import quanto
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Tensors
from narrowlab.integrations.quanto import FORMATS
from narrowlab.nn.library import LibraryLinear

# What quanto's constructor adds to a layer. The buffers, for activations, are not used.
ATTRIBUTES = "weight_qtype", "weight_group_size", "activation_qtype", "_quantize_hooks", "optimizer"
BUFFERS = "input_scale", "output_scale"


# Python lets an object change class only if the first bases match, and quanto's is a mixin.
class QLinear(LibraryLinear, quanto.QLinear):  # type: ignore[misc]
    def forward(self, input: Tensor | None = None) -> Tensor:
        if input is None:
            return self.decode().to(self.device)
        weight = self.weight
        if "_hf_hook" in self.__dict__:
            weight = weight.to(input.device)
        is_packed_mm = input.is_cpu and (self.format.name, input.dtype) == ("qint8", torch.bfloat16)
        if is_packed_mm and self.in_features % 16:  # for which quanto's choice of kernel segfaults
            weight = weight.dequantize()
        if input.is_cpu:
            input = _aligned(input)
        # quanto 0.2.7 adds the bias as a second step too, but forgets to in its FP8 CUDA path.
        y = functional.linear(input, weight)
        return y if self.bias is None else y + self.bias

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """accelerate cannot rebuild quanto's tensors, so under its hook `forward` moves them."""
        named = super().named_parameters(*args, **kwargs)
        return (pair for pair in named if pair[0] != "weight" or "_old_forward" not in vars(self))

    def _hold(self, tensors: Tensors) -> None:
        weight = tensors["weight"]
        shape = self.in_features, self.out_features
        model = quanto.QLinear(*shape, dtype=weight.dtype, device="meta", weights=self.format.name)
        for name in ATTRIBUTES:
            setattr(self, name, getattr(model, name))
        for name in BUFFERS:
            self.register_buffer(name, torch.ones((), dtype=weight.dtype, device=weight.device))
        super()._hold(tensors)

    def drop_tensors(self) -> None:
        super().drop_tensors()
        for name in (*ATTRIBUTES, *BUFFERS):
            delattr(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        qtype = state["weight_qtype"]  # the first release had no `format`
        format = next(one for one in FORMATS if quanto.qtypes[one.name] == qtype)
        super().__setstate__({"format": format} | state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """quanto's tensors have no deep copy, which PEFT's `modules_to_save` makes."""
        memo.setdefault(id(self.weight), nn.Parameter(_copied(self.weight), requires_grad=False))
        memo[id(self)] = copy = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy


def _aligned(x: Tensor) -> Tensor:
    """The CPU kernels that quanto takes refuse other strides, and segfault on other addresses."""
    is_odd = not torch.compiler.is_compiling() and x.data_ptr() % 64
    return x.clone(memory_format=torch.contiguous_format) if is_odd else x.contiguous()


def _copied(tensor: Any) -> Tensor:
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.detach().clone()
    names, context = tensor.__tensor_flatten__()
    inner = {name: _copied(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, None, None)
