"""`generate`'s loop for greedy and sampled tokens.

Each step is launched before the host looks at the token that it takes, so the GPU never waits. A
call that stops early has run one step too many, of which nothing is seen: processors, criteria and
the random numbers go just as in transformers' loop.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from narrowlab.integrations.fusion.language.limits import cache_in
from narrowlab.integrations.fusion.language.session import session_for


def sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    position_ids: Tensor,
    attention_mask: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    streamer: Any = None,
    **given: Any,
) -> Any:
    config, is_detailed = generation_config, generation_config.return_dict_in_generate
    all_scores: Any = () if is_detailed and config.output_scores else None
    all_logits: Any = () if is_detailed and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    prompt = model.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    (batch, count, _), given_count = prompt.shape, input_ids.shape[1]
    is_done = input_ids.new_zeros(batch, dtype=torch.bool)

    with session_for(model, prompt, config.max_length - given_count) as session:
        logits = session.start(model, prompt, attention_mask, position_ids)
        while True:
            logits = logits.to(torch.float32, copy=True)
            scores = logits_processor(input_ids, logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = (
                scores.softmax(1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(1)
            )
            if pads:
                tokens = torch.where(is_done, config._pad_token_tensor, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            is_done = is_done | stopping_criteria(input_ids, all_scores)

            arrival = _sent_to_host(is_done, *([] if streamer is None else [tokens]))
            is_ahead = logits.is_cuda and input_ids.shape[1] < config.max_length
            if is_ahead:
                logits = session.step(model, tokens)
            stopped, *streamed = arrival()
            if streamer is not None:
                streamer.put(*streamed)
            if stopped.all():
                break
            if not is_ahead:
                logits = session.step(model, tokens)

        if streamer is not None:
            streamer.end()
        if not is_detailed:
            return input_ids
        (name, cache), count = cache_in(given), count + input_ids.shape[1] - given_count - 1
        for index, (keys, values) in enumerate(session.cache[..., :count, :]):
            cache.update(keys, values, index)  # which copies them
    return GenerateDecoderOnlyOutput(input_ids, all_scores, all_logits, **{name: cache})


def _sent_to_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Gives what waits for their copies, and not for the work that has been launched since."""
    if not tensors[0].is_cuda:
        return lambda: [one.cpu() for one in tensors]
    copies = [one.to("cpu", non_blocking=True) for one in tensors]
    event = torch.cuda.current_stream(tensors[0].device).record_event()

    def arrival() -> list[Tensor]:
        event.synchronize()
        return [one.clone() for one in copies]  # a streamer may keep them, and these are pinned

    return arrival
