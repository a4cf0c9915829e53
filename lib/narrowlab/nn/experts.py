"""Experts whose stacks are stored in a format. Each is then a child, under its old name."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.nn import mixture, stored
from narrowlab.nn.forwards import swap_class
from narrowlab.nn.linear import QuantStack
from narrowlab.nn.quantized import expect_weight
from narrowlab.nn.stacks import STACKS, gate_of
from narrowlab.ops.arguments import needs_gradient
from narrowlab.ops.experts import Gate


class QuantExperts(nn.Module):
    """One of its two stacks may still be dense. That, and the biases, are frozen too."""

    dense_class: type[nn.Module]  # what it was
    gating: Gate
    is_transposed: bool

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if needs_gradient(*self._parameters.values()):
            _warn_of_training()
        return mixture.mix(self, hidden_states, top_k_index, top_k_weights)

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(stack := self._modules.get(name), QuantStack):
            super().__setattr__(name, value)
        elif isinstance(value, Tensor):
            stack.write(self._as_rows(stack, value))
        elif value is not stack:  # PEFT takes it for a linear layer, and would wrap it
            warnings.warn("quantized experts take no adapter, and stay as they are", stacklevel=1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key, stack in self._modules.items():
            if not isinstance(stack, QuantStack):
                continue
            if (dense := stored.take_weight(state, prefix, key)) is not None:
                state[f"{prefix}{key}.weight"] = self._as_rows(stack, dense)
        super()._load_from_state_dict(state, prefix, *rest)

    def _as_rows(self, stack: QuantStack, dense: Tensor) -> Tensor:
        count, n, k = stack.stacked_shape
        expect_weight(dense, (count, k, n) if self.is_transposed else (count, n, k))
        return (dense.mT if self.is_transposed else dense).flatten(0, 1)


@torch.compiler.assume_constant_result  # so that the compiler calls it while it traces
def _warn_of_training() -> None:
    message = "all the parameters of quantized experts stay frozen; to train them, nl.dequantize"
    warnings.warn(message, stacklevel=1)


def attach(stack: Any) -> None:
    """Put what stood in for a dense stack into the model, in its parameter's place."""
    if (owner := vars(stack).pop("owner", None)) is None:
        return
    if not isinstance(owner, QuantExperts):
        vars(owner).update(gating=gate_of(owner), dense_class=type(owner))
        swap_class(owner, QuantExperts)
    del owner._parameters[stack.key]
    owner._modules[stack.key] = stack
    owner.requires_grad_(False)


def decoded_stack(owner: Any, key: str) -> Tensor:
    """In the shape that transformers gives it."""
    weight = owner._modules[key].by_expert
    return weight.mT.contiguous() if owner.is_transposed else weight


def detach(owner: Any, key: str) -> None:
    """Make a stack a dense, frozen parameter again."""
    with torch.inference_mode(False), torch.no_grad():
        weight = nn.Parameter(decoded_stack(owner, key), False)
        owner._parameters = {key: weight} | owner._parameters
    del owner._modules[key]
    if not owner._modules.keys() & STACKS:
        swap_class(owner, vars(owner).pop("dense_class"))
        del vars(owner)["gating"]
