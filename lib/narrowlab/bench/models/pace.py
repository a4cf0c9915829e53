"""The time of every layer in every format, at the user's batch size, for time budgets."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from narrowlab.bench.models.subject import Subject
from narrowlab.bench.timing import Clocks, Uncapturable

LEAST_ROUNDS = 5  # a recipe rests on these medians, however few `iterations` there are


@torch.no_grad()
def layer_times(subject: Subject, models: Mapping[str, nn.Module]) -> dict[str, list[float]]:
    """For each of `models`, the µs that each layer takes in one call of the model.

    Like layers are timed as one, and the calls go round them, so that a weight is about as cold as
    in the model. The models take turns. One that cannot run on the device's clock is left out.
    """
    clocks, parameters = Clocks(subject.task.device), subject.parameters
    alike: dict[Any, list[str]] = defaultdict(list)
    for name, capture in subject.captures.items():
        alike[repr(subject.dense.get_submodule(name)), capture.x.shape].append(name)
    times: dict[str, dict[str, float]] = {contender: {} for contender in models}
    for names in alike.values():
        x, turns = _input(subject, names[0]), {}
        for contender in list(times):
            calls = [partial(models[contender].get_submodule(name), x) for name in names]
            try:
                turns[contender] = clocks.make(clocks.kinds(x.device)[0], calls)
            except Uncapturable:
                del times[contender]
        rounds = parameters.warmup + max(parameters.iterations, LEAST_ROUNDS)
        samples = [[clock.sample_us() for clock in turns.values()] for _ in range(rounds)]
        for contender, own in zip(turns, zip(*samples, strict=True), strict=True):
            median = float(f"{statistics.median(own[parameters.warmup :]):.4g}")
            times[contender] |= {name: median * subject.captures[name].calls for name in names}
    return {contender: [*map(own.__getitem__, subject.shapes)] for contender, own in times.items()}


def _input(subject: Subject, name: str) -> Tensor:
    """What the model gave the layer, cut or repeated to `batch_size`."""
    x, task = subject.captures[name].x, subject.task
    item = 3 if isinstance(subject.dense.get_submodule(name), nn.Conv2d) else 1
    rows = x.reshape(-1, *x.shape[-item:])
    wanted = round(len(rows) * (subject.parameters.batch_size or task.items) / task.items)
    return rows[torch.arange(max(wanted, 1)) % len(rows)].to(task.device)
