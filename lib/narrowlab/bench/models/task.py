"""A model with its inputs: one part to choose a recipe on, and another to judge it."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowlab.bench.error import relative_error
from narrowlab.bench.runner import Checked
from narrowlab.runtime.device import synchronize

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of one forward pass


class Task:
    """Any module. Its damage is the squared relative error of all the floats that it returns."""

    def __init__(self, dense: nn.Module, choosing: list[Call], held_out: list[Call]) -> None:
        self.dense = dense.eval().requires_grad_(False)
        self.device = next(dense.parameters()).device
        self.choosing, self.held_out = choosing, held_out

    def run(self, model: nn.Module, call: Call) -> Tensor:
        args, kwargs = tree_map_only(Tensor, lambda one: one.to(self.device, copy=True), call)
        output = model(*args, **kwargs)
        leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
        floats = [one for one in leaves if isinstance(one, Tensor) and one.is_floating_point()]
        if not floats:
            raise TypeError("the model returns no floats to compare; wrap it so that it does")
        return self._compared(floats).float()

    def direction(self, output: Tensor, signs: Tensor) -> Tensor:
        """From random `signs`, a vector v for which a change δ does a mean harm of (v·δ)²."""
        return signs

    def scale(self, output: Tensor) -> float:
        """What the harm to `output` is a share of."""
        return float(output.square().sum())

    @torch.no_grad()
    def judge(self, model: nn.Module) -> Checked:
        outputs = [self.run(model, call).cpu() for call in self.held_out]
        whole = relative_error(torch.cat(outputs), torch.cat(self.expected))
        each = list(map(relative_error, outputs, self.expected))
        return Checked("", metrics={"rel_error": whole}, series={"rel_error": each})

    @torch.no_grad()
    def time_us(self, model: nn.Module) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        self.run(model, self.held_out[0])
        synchronize(self.device)
        return (time.perf_counter() - start) * 1e6

    @cached_property
    def expected(self) -> list[Tensor]:
        with torch.no_grad():
            return [self.run(self.dense, call).cpu() for call in self.held_out]

    def _compared(self, floats: list[Tensor]) -> Tensor:
        return torch.cat([one.flatten() for one in floats])
