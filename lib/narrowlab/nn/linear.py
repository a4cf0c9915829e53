"""The one layer class that serves all our formats."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.nn import function, stored
from narrowlab.nn.dense import is_conv1d_class
from narrowlab.nn.quantized import Quantized, encode, is_finite
from narrowlab.nn.rows import take_rows
from narrowlab.nn.stacks import Stacked
from narrowlab.nn.weight import DecodedWeight
from narrowlab.ops.quantize.activations import Activations

__all__ = ["Filters", "PaddedLinear", "QuantLinear", "QuantStack", "encode", "is_finite"]


class QuantLinear(Quantized):
    """Each of the format's tensors is a frozen parameter."""

    input_format: str | None  # the `out_format` with which a producer can feed it, if any
    _names: dict[str, str]  # of the parameter that holds each of the format's tensors
    _shape: Shape  # as stored, so with any padding

    @staticmethod
    def _class_for(
        layer: nn.Module, format: Format, tensors: Tensors, shape: Shape
    ) -> type[nn.Module]:
        if isinstance(layer, Filters):
            return Filters
        if isinstance(layer, Stacked):
            return QuantStack
        return QuantLinear if format.held_shape(tensors, shape) == shape else PaddedLinear

    @property
    def tensors(self) -> Tensors:
        parameters: Any = self._parameters
        try:
            return {key: parameters[name] for key, name in self._names.items()}
        except KeyError:  # DataParallel's replicas hold them as plain attributes
            return {key: getattr(self, name) for key, name in self._names.items()}

    def forward(self, input: Tensor | Activations) -> Tensor:
        product: Any = function.multiply if isinstance(input, Activations) else function.linear
        try:  # `Module.__getattr__` is slow, and needed only if something has taken the bias over
            bias = self._parameters["bias"]
        except KeyError:
            bias = self.bias
        return product(input, self.format, self.tensors, bias, self._shape)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The decoded (N, K) weight in the original basis. Writing to it quantizes again."""
        if torch.compiler.is_compiling():
            return self.decode()
        shape = self.out_features, self.in_features
        like = torch.empty(shape, dtype=self.float_dtype, device="meta")
        return DecodedWeight(like, self.device, self.decode, self._rewrite)

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        tensors = self.tensors
        if next(iter(tensors.values())).is_meta and (hook := self.offloader):
            tensors = {key: hook.weights_map[self._names[key]].to(self.device) for key in tensors}
        held = function.decode(self.format, tensors, self._shape, dtype or self.float_dtype)
        return held[:, : self.in_features].contiguous()

    def tie(self, source: "QuantLinear") -> None:
        """Hold the very parameters of `source`, which has the same format and shape."""
        for name in self._names.values():
            self._parameters[name] = source._parameters[name]

    def drop_tensors(self) -> None:
        for name in (*self._names.values(), stored.FLOAT_LIKE):
            self._parameters.pop(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._rewrite(value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if keys := vars(self).pop("_keys", None):  # the first release held them as buffers
            buffers = state["_buffers"]
            self._hold({key: buffers.pop(self.format.prefix + key) for key in keys})
        stored.keep_frozen(self.tensors)

    def _rewrite(self, weight: Any) -> None:
        if not (isinstance(weight, DecodedWeight) and weight.read == self.decode):
            self.write(weight)

    def replace(self, tensors: Tensors) -> None:
        if stored.outline(self.tensors) != stored.outline(tensors):
            return super().replace(tensors)
        for key, tensor in self.tensors.items():  # in place, so that captured CUDA graphs see it
            tensor.copy_(tensors[key])
        return None

    def _hold(self, tensors: Tensors) -> None:
        self._shape = self.format.held_shape(tensors, (self.out_features, self.in_features))
        self._names = {key: self.format.prefix + key for key in sorted(tensors)}
        if self.bias is None:
            device = next(iter(tensors.values())).device
            like = torch.empty(0, dtype=self.float_dtype, device=device)
            self._parameters[stored.FLOAT_LIKE] = nn.Parameter(like, requires_grad=False)
        for key, name in self._names.items():
            self._parameters[name] = stored.parameter(tensors[key])
        is_padded = self._shape[1] != self.in_features
        self.input_format = None if is_padded else self.format.input_format(tensors, self._shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stored tensors follow a move but not a cast, so `.half()` cannot round the scales."""
        held = {id(tensor) for tensor in self.tensors.values()}
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype, device=self.device)).dtype

        def guarded(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            was_cast = id(tensor) in held and result.dtype != tensor.dtype
            return tensor.to(result.device) if was_cast else result

        super()._apply(guarded, recurse)
        stored.keep_frozen(self.tensors)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        destination[prefix + "weight"] = stored.placeholder((self.in_features,), self.float_dtype)
        super()._save_to_state_dict(destination, prefix, *rest)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = {key: prefix + name for key, name in self._names.items()}
        if (dense := stored.take_weight(state, prefix)) is not None:
            self.rewrite(dense.T if is_conv1d_class(self.dense_class) else dense)
            state.update({names[key]: tensor for key, tensor in self.tensors.items()})
        given = {key: state[name] for key, name in names.items() if name in state}
        # Half of a weight, or rounded scales, would decode to garbage.
        if given and (reason := stored.why_not_like(self.tensors, given, self.format)):
            rest[-1].append(f"{prefix}{self.format.prefix}* {reason}")
            return
        state.update({names[key]: stored.for_kernels(tensor) for key, tensor in given.items()})
        state.pop(like := prefix + stored.FLOAT_LIKE, None)
        if (own := self._parameters.get(stored.FLOAT_LIKE)) is not None:
            state[like] = own.to(next(iter(given.values()), own).device) if own.is_meta else own
        super()._load_from_state_dict(state, prefix, *rest)
        stored.keep_frozen(self.tensors)


class PaddedLinear(QuantLinear):
    """Its K does not suit the format, so the weight and each input gain columns of zeros."""

    def forward(self, input: Tensor | Activations) -> Tensor:
        if isinstance(input, Activations) or input.shape[-1:] != (self.in_features,):
            raise RuntimeError(
                f"this {self.format.name} layer takes floats of shape (..., {self.in_features}), "
                f"got {type(input).__name__} of shape {tuple(input.shape)}"
            )
        return super().forward(functional.pad(input, (0, self._shape[1] - self.in_features)))


class QuantStack(Stacked, QuantLinear):
    """One weight of all the experts that own it."""

    def forward(self) -> Tensors:  # type: ignore[override]
        """Its stored tensors. A call is when offloading hooks fetch them."""
        return self.tensors

    @property
    def by_expert(self) -> Tensor:
        """Decoded, as (experts, N, K)."""
        return self.decode().view(self.stacked_shape)

    def encode(self, weight: Tensor) -> Tensors:
        return encode(self.format, weight, sliced=True)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if prefix:  # the placeholder takes the name of the dense stack
            destination[prefix.removesuffix(".")] = destination.pop(prefix + "weight")


class Filters(QuantLinear):
    """Another module's weight. It is decoded by a call, which is when offloading hooks fetch it."""

    def forward(self, ids: Tensor | None = None, by_row: Iterable[str] = ()) -> Tensor:  # type: ignore[override]
        """All the rows, or those that the 1-D `ids` name; `by_row` are the format's `row_keys`."""
        if ids is None:
            return self.decode()
        n, k = self._shape
        if not ids.shape[0]:
            return ids.new_empty((0, self.in_features), dtype=self.float_dtype)
        rows = take_rows(self.format, self.tensors, by_row, n, ids)
        held = function.decode(self.format, rows, (ids.shape[0], k), self.float_dtype)
        return held[:, : self.in_features].contiguous()
