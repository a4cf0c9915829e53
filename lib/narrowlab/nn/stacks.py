"""transformers' stacked experts, while they are dense.

Such a module holds each weight of all its experts as one 3-D parameter. To the rest of this
package, that "stack" is one linear layer, which has the rows of each expert in turn.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from narrowlab.nn.forwards import unhooked_forward
from narrowlab.ops.experts import Gate

STACKS = "gate_up_proj", "down_proj"
INTERFACE = "transformers.integrations.moe"
ACTIVATIONS = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu"}


class Stacked:
    """A stack, dense or quantized."""

    key: str  # its name among the experts'
    stacked_shape: tuple[int, int, int]  # (experts, N, K)
    _is_hf_initialized = True  # or `from_pretrained` would fill it with random values


class DenseStack(Stacked, nn.Linear):
    """Stands in for a stack, and is no part of the model. Its weight is the very parameter."""

    owner: nn.Module

    def __init__(self, owner: Any, key: str) -> None:
        nn.Module.__init__(self)
        vars(self)["owner"] = owner
        self.key, self.is_transposed = key, owner.is_transposed
        self._parameters.update(weight=owner._parameters[key], bias=None)
        count, n, k = self.by_expert.shape
        self.stacked_shape, self.out_features, self.in_features = (count, n, k), count * n, k

    @property
    def by_expert(self) -> Tensor:
        """(experts, N, K)."""
        weight = self.weight.detach()
        return weight.mT if self.is_transposed else weight


def dense_stacks(module: nn.Module) -> dict[str, DenseStack]:
    if "is_transposed" not in vars(module) or not vars(module).get("has_gate"):
        return {}
    keys = [key for key in STACKS if getattr(module._parameters.get(key), "ndim", 0) == 3]
    return {key: DenseStack(module, key) for key in keys}


def named_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """All the modules under all their names, and the dense stacks."""
    stacks: dict[nn.Module, dict[str, DenseStack]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        yield name, module
        for key, stack in stacks.setdefault(module, dense_stacks(module)).items():
            yield f"{name}.{key}".lstrip("."), stack


def layer_at(model: nn.Module, path: str) -> nn.Module:
    """`get_submodule`, which finds a dense stack too."""
    owner, _, key = path.rpartition(".")
    return dense_stacks(model.get_submodule(owner)).get(key) or model.get_submodule(path)


def gate_of(experts: Any) -> Gate | None:
    """None for one that we do not know."""
    if "gating" in vars(experts):  # which quantized experts keep
        return experts.gating
    function = getattr(experts._apply_gate, "__qualname__", "")
    if function == "GptOssExperts._apply_gate":
        return Gate("clamped", float(experts.alpha), float(experts.limit))
    activation = ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)
    return Gate(activation) if activation and function == "_default_apply_gate" else None


def why_not_experts(experts: nn.Module) -> str | None:
    """What they do beyond transformers' interface for experts, and would stop doing."""
    facts, kind, forward = vars(experts), type(experts).__name__, unhooked_forward(experts)
    if "gating" not in facts and getattr(forward, "__globals__", {}).get("__name__") != INTERFACE:
        return f"{kind} has a forward of its own"
    if facts.get("has_post_expert_norm"):
        return f"{kind} has a norm after each expert"
    return None if gate_of(experts) else f"{kind} has an activation of its own"
