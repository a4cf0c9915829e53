"""A batch's cache, and the CUDA graph of its step. Both outlast a call, and serve the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from narrowlab.integrations.fusion.language.layers import PromptAttention, next_logits, turns_at
from narrowlab.integrations.fusion.language.limits import modules_in
from narrowlab.ops.attention import step
from narrowlab.ops.attention.step import Past

AHEAD = 1024  # new tokens that have room at first, since a call's limit is often far away
ROUND = 256  # a capacity is a multiple of this, so that calls of about one length share a graph
FACTS = "format", "variance_epsilon", "attention_scaling", "top_k", "norm_topk_prob"


class Session:
    """It holds no reference to its model, which can therefore be freed."""

    graph: torch.cuda.CUDAGraph | None
    logits: Tensor  # which the graph writes

    @torch.inference_mode(False)  # so that a call in any mode can write to it
    def __init__(self, model: Any, prompt: Tensor, capacity: int, basis: list[Any]) -> None:
        config, device, batch = model.config, prompt.device, len(prompt)
        width = model.model.layers[0].self_attn.head_dim
        self.basis, self.count = basis, 0  # of the columns in use, as the host knows it
        self.tokens, self.positions = torch.zeros(2, batch, 1, dtype=torch.long, device=device)
        self.turns = torch.zeros(batch, 1, width // 2, dtype=torch.complex64, device=device)
        shapes = (batch,), (1,), (batch, config.num_attention_heads)
        self.extent = [torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes]
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, capacity, width
        self._hold(prompt.new_empty(shape))

    @property
    def capacity(self) -> int:
        return self.cache.shape[4]

    def start(self, model: Any, x: Tensor, mask: Tensor | None, positions: Tensor) -> Tensor:
        """The logits after a prompt, which is embedded. Its `mask` hides padding on the left."""
        batch, self.count, _ = x.shape
        (starts, length, _), positions = self.extent, positions.expand(batch, -1)
        seen = None if mask is None or mask.all() else mask.bool()
        starts.zero_() if seen is None else starts.copy_(self.count - seen.sum(1))
        length.fill_(self.count)
        self.positions.copy_(positions[:, -1:] + 1)
        return next_logits(model, x, turns_at(model, positions), self.pasts, PromptAttention(seen))

    def step(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits after one more token each. They last until the next step."""
        if self.count == self.capacity:
            self._grow()
        self.count += 1
        self.tokens.copy_(tokens[:, None])
        if _follows_length(model):
            self.turns.copy_(turns_at(model, self.positions))
        if self.graph:
            self.graph.replay()
            return self.logits
        logits = self._advance(model)  # which also compiles, and loads, all that a capture needs
        if logits.is_cuda:
            self._capture(model)
        return logits

    @torch.inference_mode(False)  # or torch's own state for graphs would be locked in that mode
    @torch.no_grad()
    def _capture(self, model: Any) -> None:
        """`torch.cuda.graph` would also wait for the device, and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.cache.device), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")  # the collector may free another
            try:
                self.logits = self._advance(model)
            finally:
                graph.capture_end()
        self.graph = graph

    def _advance(self, model: Any) -> Tensor:
        turns = self.turns if _follows_length(model) else turns_at(model, self.positions)
        x = model.model.embed_tokens(self.tokens)
        logits = next_logits(model, x, turns, self.pasts, lambda *given: step.attend.run(given))
        self.extent[1] += 1
        self.positions += 1
        return logits

    def _hold(self, cache: Tensor) -> None:
        self.cache, self.pasts = cache, [Past(*layer, *self.extent) for layer in cache]
        self.graph = None

    @torch.inference_mode(False)
    def _grow(self) -> None:
        *leading, count, width = self.cache.shape
        larger = self.cache.new_empty(*leading, _rounded(count + max(count // 2, AHEAD)), width)
        larger[..., :count, :] = self.cache
        self._hold(larger)


idle: WeakKeyDictionary[nn.Module, Session] = WeakKeyDictionary()


@contextmanager
def session_for(model: Any, prompt: Tensor, new: int) -> Iterator[Session]:
    """The model's last one, if it fits. It is taken out meanwhile, so threads never share one."""
    capacity = _rounded(prompt.shape[1] + min(new, AHEAD))
    basis = [len(prompt), prompt.dtype, *_basis(model)]
    session = idle.pop(model, None)
    if not (session and session.basis == basis and capacity <= session.capacity <= 4 * capacity):
        del session  # before the next takes its memory
        session = Session(model, prompt, capacity, basis)
    yield session
    idle[model] = session


def _basis(model: Any) -> Iterator[Any]:
    """All that a graph has built in. The values at these addresses may change."""
    for module in modules_in(model):
        yield tuple(map(vars(module).get, FACTS))
        for one in (*module._parameters.values(), *module._buffers.values()):
            yield one is not None and (one.data_ptr(), one.dtype, one.shape)
    yield from (model.heads(layer.self_attn)[:2] for layer in model.model.layers)


def _follows_length(model: Any) -> bool:
    """Whether the rotary module picks its frequencies in Python, which a graph would not repeat."""
    kind = model.model.rotary_emb.rope_type
    return "dynamic" in kind or kind == "longrope"


def _rounded(count: int) -> int:
    return count + -count % ROUND
