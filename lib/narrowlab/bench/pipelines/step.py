"""The pipeline's first call of its denoiser, kept so that any variant can repeat it."""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from narrowlab.bench.error import relative_error
from narrowlab.bench.pipelines.sampler import Sampler
from narrowlab.integrations.fusion import fusable_blocks


class Step:
    def __init__(self, sampler: Sampler) -> None:
        self.dense, self.per_image = sampler.dense, 0
        with self.dense.register_forward_pre_hook(self._record, with_kwargs=True):
            sampler.one_image(self.dense)
        self.expected = self(self.dense)
        with FlopCounterMode(display=False) as counter:
            self(self.dense)
        self.flops = counter.get_total_flops()
        self.module_flops = {
            name.partition(".")[2]: sum(by_operator.values())
            for name, by_operator in counter.get_flop_counts().items()
        }

    @torch.no_grad()
    def __call__(self, denoiser: nn.Module) -> Tensor:
        return _flattened(denoiser(*self.args, **self.kwargs))

    def error(self, denoiser: nn.Module) -> float:
        return relative_error(self(denoiser), self.expected)

    def block_errors(self, unfused: nn.Module, fused: nn.Module) -> dict[str, list[float]]:
        """For each block on the dense model's own input: what fusing changes, and the format."""
        errors: dict[str, list[float]] = {"block_fusion_error": [], "block_format_error": []}

        def compare(name: str, _: nn.Module, args: Any, kwargs: Any, exact: Any) -> None:
            # Not through their hooks, since the unfused model may be the dense one.
            blocks = unfused.get_submodule(name), fused.get_submodule(name)
            plain, quick = (block.forward(*args, **kwargs) for block in blocks)
            for series, pair in zip(errors.values(), [(quick, plain), (plain, exact)], strict=True):
                series.append(float(f"{relative_error(*map(_flattened, pair)):.3g}"))

        with ExitStack() as hooks:
            for name, block in fusable_blocks(self.dense).items():
                hook = partial(compare, name)
                hooks.enter_context(block.register_forward_hook(hook, with_kwargs=True))
            self(self.dense)
        return errors

    def _record(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.per_image:
            self.args, self.kwargs = deepcopy((args, kwargs))
        self.per_image += 1


def _flattened(output: Any) -> Tensor:
    return torch.cat([leaf.flatten() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])
