"""transformers models that read text."""

import math
import statistics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from narrowlab.bench.models import texts
from narrowlab.bench.models.parameters import LEAST_CONTEXT, Parameters
from narrowlab.bench.models.skeleton import model_class
from narrowlab.bench.models.task import Call, Task
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import Checked


class NextToken(Task):
    """A causal language model. Its damage is the KL divergence from the dense one, a token."""

    def direction(self, output: Tensor, signs: Tensor) -> Tensor:
        # Its covariance is diag(p) − ppᵀ, the KL's second derivative in the logits.
        p = output.softmax(-1)
        spread = p.sqrt() * signs
        return spread - p * spread.sum(-1, keepdim=True)

    def scale(self, call: Call) -> float:
        return 2.0 * call[1]["input_ids"].numel()

    @torch.no_grad()
    def judge(self, model: nn.Module) -> Checked:
        divergences, losses = [], []
        for call, expected in zip(self.held_out, self.expected, strict=True):
            ours = self.run(model, call).log_softmax(-1)
            theirs = expected.to(self.device).log_softmax(-1)
            terms = torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours))
            divergences.append(max(float(terms.sum(-1).mean()), 0.0))
            following = call[1]["input_ids"][0, 1:].to(self.device)
            losses.append(float(functional.nll_loss(ours[:-1], following)))
        metrics = {
            "kl_nats": statistics.fmean(divergences),
            "perplexity": math.exp(statistics.fmean(losses)),
            "held_out_tokens": sum(map(len, self.expected)),
        }
        return Checked("", metrics=metrics, series={"kl_nats": divergences})

    def _compared(self, floats: list[Tensor]) -> Tensor:
        return floats[0][0]  # the logits of the one window


def windows(tokenizer: Any, config: Any, parameters: Parameters) -> tuple[list[Call], list[Call]]:
    """The text's first windows to choose on, and as many that follow them to judge on."""
    text = "\n".join(parameters.lines() or texts.manual())
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(ids) < 2 * LEAST_CONTEXT:
        raise ParameterError(
            f"inputs: the text has {len(ids)} tokens, and needs at least {2 * LEAST_CONTEXT}; "
            f"{2 * parameters.tokens} would all be used"
        )
    # Many models behave oddly without the token that their tokenizer starts every text with.
    marked = tokenizer("a", return_special_tokens_mask=True)
    lead = marked.input_ids[: marked.special_tokens_mask[0]]
    each = min(parameters.tokens, len(ids) // 2)
    positions = getattr(config, "max_position_embeddings", None) or parameters.context
    length = min(each, min(parameters.context, positions) - len(lead))
    count = each // length
    calls: list[Call] = []
    for start in range(0, 2 * count * length, length):
        window = torch.tensor([lead + ids[start : start + length]])
        decoder = {"decoder_input_ids": window} if config.is_encoder_decoder else {}
        calls.append(((), {"input_ids": window, **decoder}))
    return calls[:count], calls[count:]


def read(source: str, dtype: torch.dtype | str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(source)
    config.use_cache = False
    return model_class(config).from_pretrained(source, config=config, dtype=dtype)


def load(source: str, parameters: Parameters, choosing: list[Call], held_out: list[Call]) -> Task:
    dense = read(source, parameters.torch_dtype)
    is_causal = type(dense).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return (NextToken if is_causal else Task)(dense.to(parameters.torch_device), choosing, held_out)
