"""Switching a model's attention to `nl.ops.attention`.

diffusers' processors and transformers' "sdpa" all end in `scaled_dot_product_attention`. So a
switched layer keeps its own code, and only that call is rerouted, while the layer runs.
"""

import re
import warnings
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn, unflatten
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from narrowlab.convert.planning import expect_module
from narrowlab.nn.forwards import is_replaced, swap_class
from narrowlab.ops.attention.public import WIDTHS, attention, checked_pv, warn_dense
from narrowlab.results.wording import count, few

Model = TypeVar("Model", bound=nn.Module)
MIN_TOKENS = 4096  # on an H100, 24 heads of half as many gain nothing


class Setting(NamedTuple):
    pv: str
    min_tokens: int


def quantize_attention(model: Model, pv: str | None = "fp8", min_tokens: int = MIN_TOKENS) -> Model:
    """Make the attention layers of `model` run in 8 bits, in place, print which, and return it.

    A call with fewer than `min_tokens` queries or keys stays dense. `pv=None` switches back.
    """
    expect_module(model)
    if type(min_tokens) is not int or min_tokens < 0:
        raise ValueError(f"min_tokens must be a whole number, not {min_tokens!r}")
    if pv is None:
        for layer in [one for one in model.modules() if isinstance(one, Switched)]:
            swap_class(layer, layer.dense_class)
            del layer.quantized_attention
        return model
    setting = Setting(checked_pv(pv), min_tokens)
    reasons: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        if [one for one in module.modules() if _attends(one)] == [module]:  # the innermost
            reasons[_why_not(module)][name or type(module).__name__] = module
    taken = reasons.pop(None, {})
    left = "; ".join(f"{_listed(layers)}, since {reason}" for reason, layers in reasons.items())
    if not taken:
        raise ValueError(f"{type(model).__name__} has no attention to quantize. {left}".strip())
    for one in taken.values():
        if not isinstance(one, Switched):
            swap_class(one, _switched(one.__class__))
        vars(one)["quantized_attention"] = setting
    how = f"pv={setting.pv}, from {min_tokens:,} tokens"
    print(f"8-bit attention ({how}) in {count(len(taken), 'layer')}: {_listed(taken)}")
    if left:
        warnings.warn(f"attention stays dense in {left}", stacklevel=2)
    return model


def rerouted(layer: nn.Module) -> AbstractContextManager[Any]:
    """For a fused block, which attends on behalf of `layer` and never calls it."""
    return Rerouting(layer.quantized_attention) if isinstance(layer, Switched) else nullcontext()


class Rerouting(TorchFunctionMode):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting, self.has_attended = setting, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            self.has_attended = True
            if (result := self._attend(*args, **kwargs or {})) is not None:
                return result
        if func is Tensor.unflatten:  # torch 2.11 cannot compile that method inside a mode
            func = unflatten
        return func(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        pv, min_tokens = self.setting
        if query.size(-2) < min_tokens or key.size(-2) < min_tokens:
            return None
        if dropout_p:
            warn_dense("it has dropout")
            return None
        return attention(query, key, value, attn_mask, is_causal, scale, enable_gqa, pv)


class Switched(nn.Module):
    """Its sibling base is the layer's own class, whose name it keeps."""

    dense_class: type[nn.Module]
    quantized_attention: Setting

    def extra_repr(self) -> str:
        return f"8-bit attention, pv={self.quantized_attention.pv}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.dense_class,), self.__getstate__()


@cache
def _switched(kind: Any) -> type[Switched]:
    @wraps(kind.forward)
    def forward(self: Switched, *args: Any, **kwargs: Any) -> Any:
        x, setting = kwargs.get("hidden_states"), self.quantized_attention
        if x is not None and x.shape[1:-1] == (1,) and setting.min_tokens > 1:
            return kind.forward(self, *args, **kwargs)  # a mode would slow each step of generate
        with (mode := Rerouting(setting)):
            result = kind.forward(self, *args, **kwargs)
        if not mode.has_attended:
            warn_dense("its layer's backend is not scaled_dot_product_attention")
        return result

    own = {"forward": forward, "dense_class": kind, "__module__": kind.__module__}
    return type(kind.__name__, (Switched, kind), own)


def _blank(kind: Any) -> Switched:
    return object.__new__(_switched(kind))


def _attends(module: nn.Module) -> bool:
    return any(kind.__name__.endswith(("Attention", "Attn")) for kind in type(module).__mro__)


def _why_not(layer: Any) -> str | None:
    if isinstance(layer, nn.MultiheadAttention):
        return "torch's MultiheadAttention is one call"
    if is_replaced(layer):
        return "its forward has been replaced"
    used = getattr(getattr(layer, "config", None), "_attn_implementation", None) or "sdpa"
    if used != "sdpa":
        return f"it is {used}; call model.set_attn_implementation('sdpa') first"
    width = getattr(layer, "head_dim", None) or getattr(layer, "attention_head_size", None)
    if hasattr(layer, "inner_dim") and hasattr(layer, "heads"):
        width = layer.inner_dim // layer.heads
    return None if width in (None, *WIDTHS) else f"its heads have {width} channels, not 64 or 128"


def _listed(layers: dict[str, nn.Module]) -> str:
    """With a * for the numbers of several that are otherwise alike."""
    patterns = {name: re.sub(r"\b\d+\b", "*", name) for name in layers}
    sizes = Counter(patterns.values())
    shown = [f"{one} ({sizes[one]})" if sizes[one] > 1 else name for name, one in patterns.items()]
    return few(dict.fromkeys(shown), 6)
