"""The one layer class that serves all our formats."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.nn import function
from narrowlab.nn.dense import swap_class
from narrowlab.nn.weight import DecodedWeight
from narrowlab.ops.producers.activations import Activations
from narrowlab.runtime.device import without_autocast


def is_finite(weight: Tensor) -> bool:
    return all(bool(bound.isfinite()) for bound in torch.aminmax(weight.detach()))


def encode(format: Format, weight: Tensor) -> Tensors:
    """Quantize, whatever mode the caller is in, into tensors that any mode can use."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast(weight.device):
        return format.quantize(weight.detach())


class QuantLinear(nn.Linear):
    """A frozen `nn.Linear` whose weight is stored, as buffers, in a `Format`."""

    format: Format
    float_dtype: torch.dtype  # of the decoded weight
    input_format: str | None  # the `out_format` with which a producer can feed it, if any
    _keys: tuple[str, ...]

    @classmethod
    def adopt(
        cls, layer: nn.Module, format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype
    ) -> Self:
        """Turn `layer` itself into a quantized one, so that its hooks and all its owners follow."""
        if isinstance(layer, cls):
            layer._drop_tensors()
        layer._parameters.pop("weight", None)
        swap_class(layer, cls)
        self = cast(Self, layer)
        self.out_features, self.in_features = shape
        self.format, self.float_dtype = format, dtype
        self._hold(tensors)
        return self.requires_grad_(False)

    @property
    def tensors(self) -> Tensors:
        prefix, buffers = self.format.prefix, cast(Tensors, self._buffers)
        return {key: buffers[prefix + key] for key in self._keys}

    def forward(self, input: Tensor | Activations) -> Tensor:
        if isinstance(input, Activations):
            return function.multiply(input, self.format, self.tensors, self.bias, self._shape)
        return function.linear(input, self.format, self.tensors, self.bias, self._shape)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The decoded (N, K) weight in the original basis. Writing to it quantizes again."""
        if torch.compiler.is_compiling():
            return self._decode()
        like = torch.empty(self._shape, dtype=self.float_dtype, device="meta")
        return DecodedWeight(like, self._device, self._decode, self._rewrite)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rewrite(value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # which need not hold `input_format`
        self.input_format = self.format.input_format(self.tensors, self._shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}"

    @property
    def _shape(self) -> Shape:
        return self.out_features, self.in_features

    @property
    def _device(self) -> torch.device:
        return self.tensors[self._keys[0]].device

    def _decode(self) -> Tensor:
        return function.decode(self.format, self.tensors, self._shape, self.float_dtype)

    def _rewrite(self, weight: Any) -> None:
        if not isinstance(weight, Tensor) or weight.shape != self._shape:
            found = tuple(weight.shape) if isinstance(weight, Tensor) else weight
            raise ValueError(f"the new weight must be a tensor of shape {self._shape}, not {found}")
        if self._device.type == "meta":
            raise RuntimeError("this layer is offloaded or empty, so a new weight would be lost")
        weight = weight.read() if isinstance(weight, DecodedWeight) else weight
        if not is_finite(weight):
            raise ValueError("the new weight holds NaN or infinity; the layer is unchanged")
        old, new = self.tensors, encode(self.format, weight.to(self._device))
        if _outline(old) != _outline(new):
            self._drop_tensors()
            self._hold(new)
            return
        for key, tensor in old.items():  # in place, so that captured CUDA graphs see it
            tensor.copy_(new[key])

    def _hold(self, tensors: Tensors) -> None:
        self._keys = tuple(sorted(tensors))
        for key in self._keys:
            self.register_buffer(self.format.prefix + key, tensors[key].contiguous())
        self.input_format = self.format.input_format(tensors, self._shape)

    def _drop_tensors(self) -> None:
        for key in self._keys:
            delattr(self, self.format.prefix + key)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stored tensors follow a move but not a cast, so `.half()` cannot round the scales."""
        stored = {id(tensor) for tensor in self.tensors.values()}
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype, device=self._device)).dtype

        def guarded(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            was_cast = id(tensor) in stored and result.dtype != tensor.dtype
            return tensor.to(result.device) if was_cast else result

        return super()._apply(guarded, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stem, errors = prefix + self.format.prefix, rest[-1]
        if prefix + "weight" in state:
            self._rewrite(state.pop(prefix + "weight"))
            state.update({stem + key: tensor for key, tensor in self.tensors.items()})
        ours = _outline(self.tensors)
        given = _outline({key: state[stem + key] for key in ours if stem + key in state})
        if given and given != ours:  # half of a weight, or rounded scales, would decode to garbage
            errors.append(f"{stem}* should be {ours} for {self.format.name}, not {given}")
            return
        super()._load_from_state_dict(state, prefix, *rest)


def _outline(tensors: Tensors) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
