"""transformers models that read text."""

import math
import statistics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from narrowlab.bench.error import kl_nats
from narrowlab.bench.models import texts
from narrowlab.bench.models.parameters import LEAST_CONTEXT, Parameters
from narrowlab.bench.models.skeleton import model_class
from narrowlab.bench.models.task import Parts, Task
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import Checked
from narrowlab.convert.calibration.batches import Call

STACKED = 8  # windows in one batch for calibration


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
            logits = self.run(model, call)
            divergences.append(kl_nats(logits, expected.to(self.device)))
            following = call[1]["input_ids"][0, 1:].to(self.device)
            losses.append(float(functional.cross_entropy(logits[:-1], following)))
        metrics = {
            "kl_nats": statistics.fmean(divergences),
            "perplexity": math.exp(statistics.fmean(losses)),
            "held_out_tokens": sum(map(len, self.expected)),
        }
        return Checked("", metrics=metrics, series={"kl_nats": divergences})

    def _compared(self, floats: list[Tensor]) -> Tensor:
        return floats[0][0]  # the logits of the one window


def windows(tokenizer: Any, config: Any, parameters: Parameters) -> Parts:
    """The text's first windows to choose on, as many again to judge on, and more to calibrate."""
    text = "\n".join(parameters.lines() or texts.manual())
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(ids) < 2 * LEAST_CONTEXT:
        raise ParameterError(
            f"inputs: the text has {len(ids)} tokens, and needs at least {2 * LEAST_CONTEXT}; "
            f"{2 * parameters.tokens + parameters.calibration_tokens} would all be used"
        )
    # Many models behave oddly without the token that their tokenizer starts every text with.
    marked = tokenizer("a", return_special_tokens_mask=True)
    lead = marked.input_ids[: marked.special_tokens_mask[0]]
    calibrates = parameters.calibrate and len(ids) >= 3 * LEAST_CONTEXT
    each = min(parameters.tokens, len(ids) // (2 + calibrates))
    positions = getattr(config, "max_position_embeddings", None) or parameters.context
    length = min(each, min(parameters.context, positions) - len(lead))
    count = each // length
    wanted = 2 * count + calibrates * max(parameters.calibration_tokens // length, 1)
    starts = range(0, len(ids) - length + 1, length)[:wanted]
    rows = torch.tensor([lead + ids[start : start + length] for start in starts])

    def calls(part: Tensor, size: int) -> list[Call]:
        names = ["input_ids"] + ["decoder_input_ids"] * config.is_encoder_decoder
        return [Call((), dict.fromkeys(names, one)) for one in part.split(size) if len(one)]

    choosing, held_out, rest = rows.tensor_split([count, 2 * count])
    return Parts(calls(choosing, 1), calls(held_out, 1), calls(rest, STACKED), rows.shape[1])


def read(source: str, dtype: torch.dtype | str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(source)
    config.use_cache = False
    return model_class(config).from_pretrained(source, config=config, dtype=dtype)


def load(
    source: str, parameters: Parameters, choosing: list[Call], held_out: list[Call], *rest: Any
) -> Task:
    dense = read(source, parameters.torch_dtype)
    is_causal = type(dense).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    kind = NextToken if is_causal else Task
    return kind(dense.to(parameters.torch_device), choosing, held_out, *rest)
