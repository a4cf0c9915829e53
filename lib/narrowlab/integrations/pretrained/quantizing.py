"""Quantizing a dense checkpoint's weights one by one, as they are read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.convert.planning import Planner, Step
from narrowlab.convert.quantize import carry_out, check_weight, share, to_convert, warn_of_skips
from narrowlab.convert.recipe import Recipe
from narrowlab.integrations.pretrained.settings import Settings
from narrowlab.nn.owner import matrix_of


class Quantizing:
    """`pending` has a step for each weight of the skeleton that is still to come."""

    def __init__(
        self, model: nn.Module, asked: Settings, stays_fp32: Callable[[str], bool], device_map: Any
    ) -> None:
        wanted = asked.include, asked.exclude, asked.min_features, asked.convolutions
        planner = Planner(model, asked.format, *wanted, asked.formats, asked.embeddings)
        planner.home = _first_device(device_map)
        steps = planner.steps()
        if not isinstance(asked.format, Recipe):  # which names its layers on purpose
            for step in steps:
                if not step.reason and stays_fp32(step.weight_name):
                    step.reason, step.expected = "the model keeps it in fp32", True
        self.model, self.steps = model, to_convert(steps)
        warn_of_skips(steps)
        self.pending = {step.weight_name: step for step in self.steps}
        self.ties = {step.module: step.tied_to or step.module for step in self.steps}

    def bytes_per_value(self, name: str) -> float:
        step = self.pending[name]
        return step.bytes_after / math.prod(step.shape)

    def take(self, name: str, weight: Tensor) -> bool:
        """False for a weight of the wrong shape, which is the library's to report."""
        step = self.pending.pop(name)
        if weight.shape != step.module.get_parameter("weight").shape:
            return False
        step.module.weight = nn.Parameter(weight, requires_grad=False)
        step.tied_to = None  # a file may hold other values for it
        check_weight(step)
        carry_out(step, sliced=True)
        return True

    def finish(self) -> list[Step]:
        """Tie what the file holds once or in equal copies. Returns the steps that are done."""
        for name in list(self.pending):
            if not (weight := self.model.get_parameter(name)).is_meta:  # it came another way
                self.take(name, weight)
        sources: dict[nn.Module, nn.Module] = {}
        for layer, group in self.ties.items():
            if matrix_of(layer) is not None:
                sources.setdefault(group, layer)
        for layer, group in self.ties.items():
            if (source := sources.get(group, layer)) is not layer and _repeats(layer, source):
                share(layer, source)
        done = [step for step in self.steps if matrix_of(step.module) is not None]
        for step in done:
            step.module.requires_grad_(False)  # a bias may have come after its weight
        return done


def _repeats(layer: nn.Module, source: Any) -> bool:
    own, theirs = matrix_of(layer), matrix_of(source)
    assert theirs is not None
    return own is None or all(
        torch.equal(one, theirs.tensors[key].to(one.device)) for key, one in own.tensors.items()
    )


def _first_device(device_map: Any) -> torch.device:
    if isinstance(device_map, str):  # "auto" and the like
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    devices = (torch.device(one) for one in (device_map or {}).values() if one != "disk")
    return next(devices, torch.device("cpu"))


def refuse_disk(device_map: Any) -> None:
    """The libraries would write dense weights or rounded scales there."""
    if isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError(
            "narrowlab cannot load layers straight to the disk; give the CPU more room in "
            "max_memory, or load the model and then call accelerate.disk_offload"
        )
