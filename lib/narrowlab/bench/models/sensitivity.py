"""What converting each layer alone would do to the model's output, for all layers at once.

Each layer's output y becomes y + gate·δ, where δ is the format's error on the layer's real input
and the gate is 0. The model thus computes what it always does, and the gradient of its output in
each gate is that layer's effect to first order. Projected on random directions, squared and
averaged, that gives the damage, at the cost of one backward pass a direction.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowlab.bench.error import offset_in
from narrowlab.bench.models.task import Task


class Capture(NamedTuple):
    """A layer in the first call of the model that reaches it."""

    x: Tensor  # its first input there
    rows: int  # of all its outputs there
    calls: int = 1


@torch.no_grad()
def capture(task: Task, names: Iterable[str]) -> dict[str, Capture]:
    """A layer that is never called, because only its weight is read, say, is left out."""
    found: dict[str, Capture] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Any, ...], y: Tensor) -> None:
        x, rows, calls = found.get(name) or (inputs[0].to("cpu", copy=True), 0, 0)
        width = y.shape[-3] if isinstance(layer, nn.Conv2d) else y.shape[-1]
        if y.numel():
            found[name] = Capture(x, rows + y.numel() // width, calls + 1)

    names = list(names)
    for call in task.choosing:
        if unseen := [name for name in names if name not in found]:
            with _hooked(task.dense, unseen, record):
                task.run(task.dense, call)
    return {name: found[name] for name in names if name in found}


def sensitivity(
    task: Task, converted: dict[str, nn.Module], probes: int, seed: int
) -> dict[str, tuple[float, float]]:
    """For each of the `converted` layers, the relative error of its output, and its damage."""
    gates = {name: torch.zeros((), device=task.device, requires_grad=True) for name in converted}
    squares = {name: torch.zeros(2, device=task.device) for name in converted}  # of δ, and of y

    def perturb(name: str, layer: nn.Module, inputs: tuple[Any, ...], y: Tensor) -> Tensor:
        with torch.no_grad():
            error = converted[name].forward(inputs[0]) - y
            product = y.float() - (0 if (bias := offset_in(y, [layer])) is None else bias)
            squares[name] += torch.stack([error.float().square().sum(), product.square().sum()])
        return y + gates[name] * error

    # Every format gets the same directions, so that their luck cancels in a comparison.
    generator = torch.Generator(task.device).manual_seed(seed)
    repeats = math.ceil(probes / len(task.choosing))
    harm = torch.zeros(len(gates), dtype=torch.float64)
    scale = sum(map(task.scale, task.choosing))
    with _hooked(task.dense, converted, perturb), torch.enable_grad():
        for call in task.choosing:
            if not (output := task.run(task.dense, call)).requires_grad:
                raise RuntimeError("no gradient leads from the model's output back to its layers")
            for remaining in reversed(range(repeats)):
                signs = torch.empty_like(output).bernoulli_(0.5, generator=generator) * 2 - 1
                slopes = torch.autograd.grad(
                    output,
                    list(gates.values()),
                    task.direction(output.detach(), signs),
                    retain_graph=remaining > 0,
                    materialize_grads=True,
                )
                harm += torch.stack(slopes).cpu().double().square() / repeats
    errors = [float((error / size.clamp(min=1e-30)).sqrt()) for error, size in squares.values()]
    damages = (harm / (scale or 1)).tolist()
    return dict(zip(converted, zip(errors, damages, strict=True), strict=True))


def _hooked(model: nn.Module, names: Iterable[str], hook: Callable[..., Any]) -> ExitStack:
    """`hook` gets a layer's name, the layer, its inputs and its output, before any other hook."""

    def called(name: str, layer: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Any:
        return hook(name, layer, (*args, *kwargs.values()), y)

    handles = ExitStack()
    for name in names:
        register = model.get_submodule(name).register_forward_hook
        handles.enter_context(register(partial(called, name), with_kwargs=True, prepend=True))
    return handles
