"""The device that a plan is made for. It is plain facts, so one can be imagined on any machine."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from narrowlab.runtime.device import IMITABLE, capability, imitated

Capability = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Target:
    device: torch.device
    capability: Capability = (0, 0)  # of the NVIDIA GPU whose paths and limits are taken
    real: Capability = (0, 0)  # of the card itself
    multiprocessors: int = 0
    shared_bytes: int = 0  # the most that one thread block can have

    @cached_property
    def kind(self) -> str:
        return self.device.type

    @cached_property
    def instructions(self) -> Capability:
        return min(self.capability, self.real)

    def lacks(self, needed: Capability) -> str | None:
        """Why it cannot run code written for compute capability `needed`, if it cannot."""
        if self.instructions >= needed:
            return None
        return "needs an NVIDIA GPU of compute capability {}.{} or later".format(*needed)


@cache
def target_of(device: torch.device) -> Target:
    if (real := capability(device)) == (0, 0):
        return Target(device)
    facts: Any = torch.cuda.get_device_properties(device)  # torch's stubs are incomplete
    taken, room = real, facts.shared_memory_per_block_optin
    if name := imitated():
        taken, room = IMITABLE[name][0], min(room, IMITABLE[name][1] << 10)
    return Target(device, taken, real, facts.multi_processor_count, room)
