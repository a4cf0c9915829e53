"""A model with its inputs: a part to choose a recipe on, one to judge it, and one to calibrate."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowlab.bench.error import offset_in, relative_error
from narrowlab.bench.runner import Checked
from narrowlab.convert.calibration.batches import Call
from narrowlab.runtime.device import synchronize


class Parts(NamedTuple):
    """The inputs of a `Task`."""

    choosing: list[Call]
    held_out: list[Call]
    calibrating: list[Call]  # none if the inputs are too few
    items: int  # in a call that chooses: what `batch_size` counts


class Task:
    """Any module. Its damage is the squared relative error of all the floats that it returns."""

    def __init__(
        self,
        dense: nn.Module,
        choosing: list[Call],
        held_out: list[Call],
        calibrating: Sequence[Call] = (),
        items: int = 1,
    ) -> None:
        self.dense = dense.eval().requires_grad_(False)
        self.device = next(dense.parameters()).device
        self.choosing, self.held_out = choosing, held_out
        self.calibrating, self.items = calibrating, items

    def run(self, model: nn.Module, call: Call) -> Tensor:
        return self._compared(self._floats(model, call)).float()

    @torch.no_grad()
    def offset(self, call: Call) -> Tensor:
        """The biases and residuals in the dense model's output, which would hide an error."""
        parts, floats = [self.dense, *tree_leaves(call)], self._floats(self.dense, call)
        found = [
            (offset_in(one, parts), torch.zeros_like(one, dtype=torch.float32)) for one in floats
        ]
        return self._compared([zeros if one is None else zeros + one for one, zeros in found])

    def _floats(self, model: nn.Module, call: Call) -> list[Tensor]:
        args, kwargs = tree_map_only(Tensor, lambda one: one.to(self.device, copy=True), call)
        output = model(*args, **kwargs)
        leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
        floats = [one for one in leaves if isinstance(one, Tensor) and one.is_floating_point()]
        if not floats:
            raise TypeError("the model returns no floats to compare; wrap it so that it does")
        return floats

    def direction(self, output: Tensor, signs: Tensor) -> Tensor:
        """From random `signs`, a vector v for which a change δ does a mean harm of (v·δ)²."""
        return signs

    @torch.no_grad()
    def scale(self, call: Call) -> float:
        """What the harm to the output of `call` is a share of."""
        return float((self.run(self.dense, call) - self.offset(call)).square().sum())

    @torch.no_grad()
    def judge(self, model: nn.Module) -> Checked:
        outputs = [self.run(model, call).cpu() for call in self.held_out]
        offsets = [self.offset(call).cpu() for call in self.held_out]
        whole = relative_error(*map(torch.cat, (outputs, self.expected, offsets)))
        each = list(map(relative_error, outputs, self.expected, offsets))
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
