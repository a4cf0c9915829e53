"""A real language model: what its attention is given, and what it predicts."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from narrowlab.bench.attention.parameters import Parameters
from narrowlab.bench.models import texts
from narrowlab.bench.models.skeleton import explained, folder_of
from narrowlab.bench.parameters import ParameterError
from narrowlab.ops.attention.public import WIDTHS

LAYERS = 3  # that are captured, evenly spread


@dataclass
class Source:
    """It is checked, and its weights are fetched, before anything is measured."""

    place: str
    text: list[int]  # the start of Python's manual
    heads: int  # of all the captured layers

    @classmethod
    def find(cls, parameters: Parameters) -> "Source":
        name, context = parameters.model, parameters.context
        with explained(name, ", or leave model out of data"):
            place = str(folder_of(name) or name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(place)
            config = transformers.AutoModelForCausalLM.from_pretrained(place).config
        heads = config.num_attention_heads
        if (
            width := getattr(config, "head_dim", None) or config.hidden_size // heads
        ) not in WIDTHS:
            raise ParameterError(f"model: {name} has heads of {width} channels, not 64 or 128")
        text = tokenizer("\n".join(texts.manual()), verbose=False).input_ids
        if context > (most := min(len(text), config.max_position_embeddings)):
            raise ParameterError(f"context: too long for {name}; the nearest valid value is {most}")
        return cls(place, text[:context], heads * min(LAYERS, config.num_hidden_layers))

    def load(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.place, dtype=dtype)
        return model.to(device).eval().requires_grad_(False)

    def logits(self, model: Any) -> Tensor:
        tokens = torch.tensor([self.text], device=model.device)
        return model(tokens, use_cache=False).logits[0].float()

    def captured(self, model: Any, tokens: int) -> list[Tensor]:
        """Q, K and V over the first `tokens`, with the heads of several layers side by side."""
        depth = model.config.num_hidden_layers
        with _Capture({depth * (2 * i + 1) // (2 * LAYERS) for i in range(LAYERS)}) as capture:
            model.base_model(torch.tensor([self.text[:tokens]], device=model.device))
        return [torch.cat(parts, 1) for parts in zip(*capture.kept, strict=True)]


class _Capture(TorchFunctionMode):
    def __init__(self, layers: set[int]) -> None:
        super().__init__()
        self.layers, self.layer, self.kept = layers, 0, list[list[Tensor]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            if self.layer in self.layers:
                heads = args[0].shape[1]
                self.kept.append([x.repeat_interleave(heads // x.shape[1], 1) for x in args[:3]])
            self.layer += 1
        return func(*args, **kwargs or {})
