"""A language model's arithmetic. For a few tokens on a GPU, a layer is five launches.

With experts it is eight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowlab.integrations.attention import rerouted
from narrowlab.nn import mixture
from narrowlab.nn.experts import QuantExperts
from narrowlab.nn.projection import project
from narrowlab.ops import experts
from narrowlab.ops.attention.step import Heads, Past
from narrowlab.ops.elementwise.rope import norm_rope
from narrowlab.ops.quantize.public import adaln

# Given a layer's q, k and v as (B, S, heads, D), then the turns, its `Past` and its `Heads`.
Attend = Callable[..., Tensor]


def next_logits(
    model: Any,
    x: Tensor,
    turns: Tensor,
    pasts: list[Past],
    attend: Attend,
    run: Callable[..., Any] = lambda _, part, *given, **named: part(*given, **named),
) -> Tensor:
    """(B, vocabulary), after the last of the (B, S, width) embedded tokens `x`.

    A benchmark passes its own `run`, to time the named parts one by one.
    """
    batch, count, _ = x.shape
    x = x.flatten(0, 1)
    for layer, past in zip(model.model.layers, pasts, strict=False):
        own, mlp = layer.self_attn, layer.mlp
        norm = _norm(layer.input_layernorm)
        qkv = run("norm+QKV", project, x, own.q_proj, own.k_proj, own.v_proj, norm=norm)
        qkv = [part.view(batch, count, -1, own.head_dim) for part in qkv]
        with rerouted(own):
            mixed = run("attention", attend, *qkv, turns, past, model.heads(own))
        (x,) = run("output", project, mixed.reshape(batch * count, -1), own.o_proj, residual=x)
        norm = _norm(layer.post_attention_layernorm)
        if "experts" in mlp._modules:
            routed = run("norm+router", _route, x, norm, mlp.gate)
            x = run("experts", _mix, mlp.experts, *routed, x, count > 1)
        else:
            both = mlp.gate_proj, mlp.up_proj
            (hidden,) = run("norm+gate+up", project, x, *both, norm=norm, is_gated=True)
            (x,) = run("down", project, hidden, mlp.down_proj, residual=x)
    last = x[count - 1 :: count]
    return run("head", project, last, model.lm_head, norm=_norm(model.model.norm))[0]


def _route(x: Tensor, norm: tuple[Tensor, float], router: Any) -> list[Tensor]:
    """The normed tokens, their experts, and those experts' shares."""
    x = adaln(x, norm="rms", weight=norm[0], eps=norm[1])
    (logits,) = project(x, router.weight)
    return [x, *experts.choose(logits, router.top_k, bool(getattr(router, "norm_topk_prob", True)))]


def _mix(
    module: Any, x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor, is_prompt: bool
) -> Tensor:
    if is_prompt and not isinstance(module, QuantExperts):  # our tiles take only narrow weights
        return module(x, chosen, shares.to(x.dtype)).add_(residual)
    return mixture.mix(module, x, chosen, shares, residual)


def turns_at(model: Any, positions: Tensor) -> Tensor:
    """(B, S, D/2) complex, from the model's own module, so with any scaling that it has."""
    cos, sin = model.model.rotary_emb(positions.new_empty(0, dtype=torch.float32), positions)
    return torch.complex(cos.chunk(2, 2)[0], sin.chunk(2, 2)[0])


class PromptAttention:
    """An `Attend` for the first tokens, of which all but the `seen` are padding."""

    def __init__(self, seen: Tensor | None) -> None:
        self.seen, self.masks = seen, dict[int | None, Tensor | None]()

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, turns: Tensor, past: Past, heads: Heads
    ) -> Tensor:
        count = q.shape[1]
        q, k, v = (one.transpose(1, 2) for one in (*heads.turned(q, k, turns, norm_rope), v))
        past.keys.narrow(2, 0, count).copy_(k)
        past.values.narrow(2, 0, count).copy_(v)
        if heads.window not in self.masks:
            self.masks[heads.window] = self._mask(count, heads.window or count, q.device)
        if (mask := self.masks[heads.window]) is not None:  # the fast kernels take no groups then
            k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=heads.scale, enable_gqa=mask is None
        ).transpose(1, 2)

    def _mask(self, count: int, window: int, device: torch.device) -> Tensor | None:
        """None if it is merely causal. Padding sees itself, so that no row is empty."""
        if self.seen is None and count <= window:
            return None
        mask = torch.ones(count, count, dtype=torch.bool, device=device).tril_().triu_(1 - window)
        if self.seen is None:
            return mask
        return mask & self.seen[:, None, None] | torch.eye(count, dtype=torch.bool, device=device)


def _norm(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon
