"""What is measured of one model's `generate`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.bench.error import kl_nats
from narrowlab.bench.generation.source import cache_bytes, mixtures
from narrowlab.bench.pipelines.variants import twin
from narrowlab.bench.timing import Clocks
from narrowlab.integrations.fusion.language import layers, session
from narrowlab.nn import mixture
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.stacks import Stacked
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops.attention import step
from narrowlab.ops.dispatch import trace
from narrowlab.runtime.device import synchronize


def wall_us(generate: Callable[..., Tensor], prompt: Tensor, count: int) -> float:
    synchronize(prompt.device)
    start = time.perf_counter()
    made = generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)
    synchronize(prompt.device)
    elapsed = time.perf_counter() - start
    if made.shape[1] != prompt.shape[1] + count:
        raise RuntimeError(f"it gave {made.shape[1] - prompt.shape[1]} tokens, not {count}")
    return elapsed * 1e6


def led_logits(generate: Callable[..., Any], tokens: Tensor, count: int) -> Tensor:
    """The first sequence's, at each step of a `generate` that is led along the last `count`."""

    def lead(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, tokens[:, ids.shape[1], None], torch.inf)

    prompt, options = tokens[:, :-count], {"return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(prompt)
    made = generate(
        prompt, attention_mask=mask, max_new_tokens=count, logits_processor=[lead], **options
    )
    return torch.stack([logits[0] for logits in made.logits])


def one_pass_logits(model: Any, tokens: Tensor, count: int, in_fp32: bool = False) -> Tensor:
    """The same from one plain call. `in_fp32`, a weight is widened only while it is used."""
    x = model.model.embed_tokens(tokens[:1, :-1])
    if in_fp32:
        originals, model, x = list(model.modules()), twin(model), x.float()
        for layer, original in zip(model.modules(), originals, strict=True):
            if isinstance(layer, nn.Linear) and not isinstance(layer, Stacked):
                vars(layer)["forward"] = partial(_widened, original)
        for block in mixtures(model):
            block.gate.weight = nn.Parameter(block.gate.weight.float(), requires_grad=False)
            vars(block.experts)["forward"] = partial(_mixed, twin(block.experts))
    return model(inputs_embeds=x, logits_to_keep=count, use_cache=False).logits[0].float()


def _widened(layer: nn.Linear, x: Tensor) -> Tensor:
    if isinstance(layer, QuantLinear):
        weight = layer.decode(torch.float32)
    elif type(layer.weight) is nn.Parameter:
        weight = layer.weight.float()
    else:  # a library's, which need not be able to decode it
        return layer(x.to(layer.weight.dtype)).float()
    return functional.linear(x, weight, None if layer.bias is None else layer.bias.float())


def _mixed(experts: nn.Module, *call: Tensor) -> Tensor:
    with trace(reference_only=True):
        return mixture.mix(experts, *call)


def agreement(logits: Tensor, dense: Tensor) -> dict[str, float]:
    same = logits.argmax(1) == dense.argmax(1)
    return {"kl_nats": kl_nats(logits, dense), "same_token": float(same.float().mean())}


def step_bytes(model: Any, batch: int, length: float) -> float:
    """What a step must read: all the weights but the embedding's, and what attention sees.

    Of the experts, it is as many as the batch would choose at random.
    """
    weights: float = resident_bytes(model.model.layers) + resident_bytes(model.lm_head)
    for block in mixtures(model):
        idle = (1 - block.gate.top_k / block.gate.num_experts) ** batch
        weights -= idle * resident_bytes(block.experts)
    config = model.config
    window = getattr(config, "sliding_window", None) or length
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    seen = [min(length, window) if kind == "sliding_attention" else length for kind in kinds]
    return weights + cache_bytes(model, batch * statistics.fmean(seen))


def parts_us(model: Any) -> dict[str, list[float]]:
    """The time of each kind of call in a step of a fused model, as its last `generate` left it.

    Each kind is timed by itself, going round the layers, and so overlaps with its own kind.
    """
    held, calls = session.idle[model], defaultdict[str, list[Any]](list)
    held.extent[1].clamp_(max=held.capacity - 1)

    def recorded(name: str, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        calls[name].append(partial(function, *given, **named))
        return calls[name][-1]()

    x, turns = model.model.embed_tokens(held.tokens), layers.turns_at(model, held.positions)
    layers.next_logits(model, x, turns, held.pasts, lambda *given: step.attend.run(given), recorded)
    clocks, times = Clocks(x.device), {}
    for name, alike in calls.items():
        clock = clocks.make(clocks.kinds(x.device)[0], alike)
        median = statistics.median(clock.sample_us() for _ in range(5))
        times[name] = [float(f"{median * len(alike):.4g}")]
    return times
