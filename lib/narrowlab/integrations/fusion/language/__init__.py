"""What the fused language models share: `generate` takes our loop wherever that gives the same.

`layers` is the model's arithmetic, `session` its cache and CUDA graph, and `sampling` the loop.
Only `generate` is fused. A plain call of the model, as in training, stays transformers' own.
"""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from narrowlab.integrations.fusion.block import Fused
from narrowlab.integrations.fusion.language import limits, sampling, session
from narrowlab.ops.attention.step import Heads
from narrowlab.ops.dispatch import FallbackWarning


class FusedLanguageModel(Fused):
    """Its sibling base is a family's `ForCausalLM`, whose layers are laid out as Llama's are."""

    family: ClassVar[str]  # how the names of its modules' classes start

    @staticmethod
    def heads(attention: Any) -> Heads:
        return Heads(attention.scaling)

    @classmethod
    def why_not(cls, block: Any) -> str | None:
        return limits.why_not_model(block, cls.family)

    def _sample(self, input_ids: Tensor, **given: Any) -> Any:
        if reason := self.why_not(self) or limits.why_not_call(self, input_ids, **given):
            return self._ordinary(reason)._sample(input_ids, **given)
        return sampling.sample(self, input_ids, **given)

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return self._ordinary("it searches beams")._beam_search(*args, **kwargs)

    def _assisted_decoding(self, input_ids: Tensor, inputs_tensor: Any = None, **given: Any) -> Any:
        """`generate` passes `inputs_tensor` only to a method that names it."""
        ordinary = self._ordinary("it checks guessed tokens")
        return ordinary._assisted_decoding(input_ids, inputs_tensor=inputs_tensor, **given)

    def _ordinary(self, reason: str) -> Any:
        if reason not in (said := vars(self).setdefault("_said", set())):
            said.add(reason)
            warnings.warn(f"generate runs unfused: {reason}", FallbackWarning, stacklevel=1)
        return super()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """A model that is moved or cast leaves no cache behind."""
        session.idle.pop(self, None)
        return super()._apply(fn, recurse)
