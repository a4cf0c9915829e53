"""A feed-forward block on weight-only layers, in two launches for a few tokens."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from narrowlab.formats.registry import resolve
from narrowlab.formats.weight_only import WeightOnly
from narrowlab.nn.dense import is_linear, shape_of, weight_of, why_not_plain
from narrowlab.nn.linear import QuantLinear, encode, is_finite
from narrowlab.ops.arguments import expect, expect_apart, needs_gradient
from narrowlab.ops.weight_only import PackedWeight, public
from narrowlab.ops.weight_only.reference import ACTIVATIONS, GATED, activate
from narrowlab.results.wording import suggest
from narrowlab.runtime.device import autocast_dtype


class QuantFFN(nn.Module):
    """down(act(up(x))), with both weights in `w4a16` or `w8a16`. The given layers are not changed.

    For `swiglu` and `geglu`, `up` has twice the hidden width: gate rows first, then up rows.
    GELU is the tanh form. Layers on the meta device give a skeleton for `load`.
    """

    def __init__(
        self, up: nn.Module, down: nn.Module, activation: str = "swiglu", format: str = "w4a16"
    ) -> None:
        super().__init__()
        self.activation, chosen = str(activation).lower(), resolve(format)
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"there is no activation {activation!r}; {suggest(self.activation, ACTIVATIONS)}"
            )
        if not isinstance(chosen, WeightOnly):
            raise ValueError(f"QuantFFN takes w4a16 or w8a16, not {chosen.name}")
        for name, layer in (("up", up), ("down", down)):
            _check_layer(name, layer, chosen)
        (rows, self.in_features), (self.out_features, self.hidden_features) = map(
            shape_of, (up, down)
        )
        if rows != (needed := self.hidden_features * (2 if self.activation in GATED else 1)):
            raise ValueError(
                f"down takes {self.hidden_features} features, so for {self.activation} "
                f"up must give {needed}, not {rows}"
            )
        kinds = [f"{weight.dtype} on {weight.device}" for weight in map(weight_of, (up, down))]
        if kinds[0] != kinds[1]:
            raise ValueError(f"up is {kinds[0]} but down is {kinds[1]}")
        self.up, self.down = _quantized(up, chosen), _quantized(down, chosen)

    def forward(
        self,
        x: Tensor,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
        impl: str = "auto",
    ) -> Tensor:
        """`x` is (..., K). `workspace` holds the M·H hidden values, in the dtype of `x`."""
        up, down = _operands(self._modules["up"]), _operands(self._modules["down"])
        if up is None or down is None or needs_gradient(x, up[1], down[1]):
            return self._layer_by_layer(x, out, impl)
        (up_weight, up_bias, dtype), (down_weight, down_bias, down_dtype) = up, down
        device = up_weight.codes.device
        public.check_input(x, self.in_features, device)
        if down_dtype != dtype or down_weight.codes.device != device:
            raise ValueError("up and down have come to differ in dtype or device")
        if cast := autocast_dtype(device):
            x, dtype = x.to(cast), cast
            up_bias, down_bias = (None if b is None else b.to(cast) for b in (up_bias, down_bias))
        if x.dtype != dtype:
            raise ValueError(f"x is {x.dtype} but the FFN is {dtype}")
        rows = (x if x.ndim == 2 else x.reshape(-1, self.in_features)).contiguous()
        target = hidden = None
        if out is not None:
            expect("out", out, (*x.shape[:-1], self.out_features), dtype, device)
            target = out if out.ndim == 2 else out.view(-1, self.out_features)
        if workspace is not None:
            hidden = self._hidden_in(workspace, rows, out)
        hidden = public.linear(rows, up_weight, up_bias, self.activation, hidden, impl)
        y = public.linear(hidden, down_weight, down_bias, None, target, impl)
        if out is not None:
            return out
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    def _hidden_in(self, workspace: Tensor, rows: Tensor, out: Tensor | None) -> Tensor:
        m, width = rows.shape[0], self.hidden_features
        expect("workspace", workspace, getattr(workspace, "shape", ()), rows.dtype, rows.device)
        if workspace.numel() < m * width:
            raise ValueError(f"workspace needs {m}×{width} elements, and has {workspace.numel()}")
        hidden = (
            workspace
            if workspace.shape == (m, width)
            else workspace.view(-1)[: m * width].view(m, width)
        )
        expect_apart("workspace", hidden, "x", rows)
        if out is not None:
            expect_apart("workspace", hidden, "out", out)
        return hidden

    def _layer_by_layer(self, x: Tensor, out: Tensor | None, impl: str) -> Tensor:
        """For gradients, and for the adapters and hooks that the fused path would pass by."""
        if impl != "auto":
            raise ValueError(f"impl={impl!r} cannot serve gradients, adapters or hooks; use auto")
        y = self.down(activate(self.up(x), self.activation))
        if out is None:
            return y
        expect("out", out, y.shape, y.dtype, y.device)
        return out.copy_(y)


def _operands(layer: nn.Module | None) -> tuple[PackedWeight, Tensor | None, torch.dtype] | None:
    """None unless `layer` is still bare. `Module.__getattr__` is avoided: it is slow."""
    if type(layer) is not QuantLinear or type(layer.format) is not WeightOnly:
        return None
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__:
        return None
    stored, bias, dtype = layer._parameters, layer._parameters["bias"], layer.float_dtype
    codes, scales = stored["weight_codes"], stored["weight_scales"]
    if codes is None or scales is None or (bias is not None and bias.dtype != dtype):
        return None
    return PackedWeight(codes, scales, stored.get("weight_block_scales")), bias, dtype


def _check_layer(name: str, layer: nn.Module, format: WeightOnly) -> None:
    if not (isinstance(layer, nn.Module) and is_linear(layer)):
        raise TypeError(f"{name} must be an nn.Linear, not {type(layer).__name__}")
    if isinstance(layer, QuantLinear):
        reason = None if layer.format == format else f"it is already {layer.format.name}"
    else:
        reason = why_not_plain(layer) or format.why_not(shape_of(layer))
        if not reason and not (weight_of(layer).is_meta or is_finite(weight_of(layer))):
            reason = "its weight holds NaN or infinity"
    if reason:
        raise ValueError(f"{name} cannot be used: {reason}")


def _quantized(layer: nn.Module, format: WeightOnly) -> nn.Module:
    if isinstance(layer, QuantLinear):
        return deepcopy(layer)
    (n, k), weight = shape_of(layer), weight_of(layer)
    copy = nn.Linear(k, n, bias=False, device="meta")
    if isinstance(layer.bias, Tensor):
        copy.bias = nn.Parameter(layer.bias.detach().to(weight.dtype, copy=True), False)
    return QuantLinear.adopt(copy, format, encode(format, weight), (n, k), weight.dtype)
