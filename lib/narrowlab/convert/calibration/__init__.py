"""Choosing codes by what a model does on real inputs. docs/calibration.md has the method.

Each batch runs twice, through the dense model and through the quantized one, and all of them cross
one block at a time. The model itself is left as it was.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm.auto import tqdm

from narrowlab.convert.calibration import experts
from narrowlab.convert.calibration.batches import calls_of
from narrowlab.convert.calibration.lockstep import Pass, blocks_of, in_lockstep
from narrowlab.convert.calibration.moments import Moments
from narrowlab.convert.calibration.patching import evaluating, lent_to
from narrowlab.convert.calibration.replay import Replay, Samples, Weights
from narrowlab.convert.calibration.rounding import round_layers
from narrowlab.convert.calibration.samples import Sample
from narrowlab.convert.planning import Step
from narrowlab.formats.base import Format, Tensors
from narrowlab.nn.dense import is_conv1d, is_linear, shape_of
from narrowlab.nn.stacks import DenseStack
from narrowlab.nn.storage import stored_bytes
from narrowlab.runtime.device import without_autocast

QUIET_S = 2  # before the progress bar shows
KEPT_BYTES = 2**31  # of a block's dense activations; those beyond are computed again
Pair = tuple[Sample, Sample | None]  # a call in the quantized model, and the same in the dense one


def calibrate(
    model: nn.Module, steps: list[Step], calibration: Any, device: torch.device | None
) -> tuple[dict[nn.Module, Tensors], dict[str, int]]:
    """The stored tensors of those of the `steps` whose layers the model calls. And for each module
    of experts, how many of them had no token."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(evaluating(model))
        calls = calls_of(model, calibration)
        # A layer that is called from outside its block is a block too.
        blocks = list(dict.fromkeys([*blocks_of(model), *map(_callee, steps)]))
        pairs = stack.enter_context(in_lockstep(model, calls, blocks))
        for kind in ("cpu", "cuda"):  # the blocks get their own autocast back
            stack.enter_context(without_autocast(torch.device(kind)))
        progress = tqdm(total=len(steps), desc="Calibrating", unit="layer", delay=QUIET_S)
        calibrator = Calibrator(steps, device, stack.enter_context(progress))
        while len(calibrator.stored) < len(steps):
            waiting = {one.stop.block for pair in pairs for one in pair if one.stop}
            if not waiting:
                break
            calibrator.cross(min(waiting, key=blocks.index), pairs)
        return calibrator.stored, calibrator.idle


class Calibrator:
    def __init__(self, steps: list[Step], device: torch.device | None, progress: Any) -> None:
        self.device, self.progress = device, progress
        self.steps: dict[nn.Module, list[Step]] = {}  # by what the model calls; experts have two
        for step in steps:
            self.steps.setdefault(_callee(step), []).append(step)
        self.homes = {step.module: step.module.get_parameter("weight").device for step in steps}
        self.stored: dict[nn.Module, Tensors] = {}
        self.idle: dict[str, int] = {}

    def cross(self, block: nn.Module, pairs: list[tuple[Pass, Pass]]) -> None:
        """Solve the layers of `block`, and take the passes that wait there to their next one."""
        layers = [one for one in block.modules() if one in self.steps]
        replays = {
            one: Replay(one.stop, layers, self.device)
            for pair in pairs
            for one in pair
            if one.stop and one.stop.block is block
        }
        # Where a router has sent the dense pass elsewhere, the dense block gets our input instead.
        lessons = [
            (replays.get(dense) or Replay(replays[ours].stop, layers, self.device), replays[ours])
            for dense, ours in pairs
            if ours in replays
        ]
        with lent_to(block, self.device):
            weights = self._decoded(layers)
            for stage, calls in self._stages(lessons) if len(weights) < len(layers) else ():
                self._solve(stage, calls, _sampled(stage[0], lessons, weights))
                weights |= self._decoded(stage)
            del lessons
            outputs = {
                one: replays.pop(one).finish(own)
                for pair in pairs
                for one, own in zip(pair, ({}, weights), strict=True)
                if one in replays
            }
        for one in list(outputs):
            one.resume(outputs.pop(one))

    def _stages(self, lessons: list[tuple[Replay, Replay]]) -> list[tuple[list[nn.Module], int]]:
        """The unsolved layers in the order of their calls, those that always share an input
        together, and how often each is called."""
        inputs: dict[nn.Module, list[tuple[int, int]]] = {}
        room = KEPT_BYTES
        for index, (dense, ours) in enumerate(lessons):
            samples = dense.trace()
            for layer, calls in samples.items():
                inputs.setdefault(layer, []).extend((index, id(call.x)) for call in calls)
            if (room := room - _bytes(samples)) < 0:
                dense.forget()
                ours.forget()
        stages: dict[Any, tuple[list[nn.Module], int]] = {}
        for layer, seen in inputs.items():
            if not self._is_solved(layer):
                key = tuple(seen) if is_linear(layer) else layer
                stages.setdefault(key, ([], len(seen)))[0].append(layer)
        return list(stages.values())

    def _solve(self, stage: list[nn.Module], calls: int, samples: Iterable[Pair]) -> None:
        steps = [step for layer in stage for step in self.steps[layer]]
        if isinstance(steps[0].module, DenseStack):
            if lessons := [experts.Lesson.of(*pair) for pair in samples]:
                for step, tensors, idle in experts.solve(stage[0], steps, lessons):
                    self._store(step, tensors)
                    self.idle[step.name.rpartition(".")[0]] = idle
            return
        moments = Moments(stage, calls)
        for pair in samples:
            moments.add(*pair)
        if not moments.rows:
            return
        moments.expect_finite(steps[0].label)
        aims, hessian = moments.conclude()
        del moments  # which holds as much again as the Hessian
        for format in dict.fromkeys(map(_format, steps)):
            members = [at for at, step in enumerate(steps) if step.format == format]
            joined = [steps[at].is_joined for at in members]
            solved = round_layers(format, [aims[at] for at in members], joined, hessian)
            for at, tensors in zip(members, solved, strict=True):
                self._store(steps[at], tensors)

    def _store(self, step: Step, tensors: Tensors) -> None:
        home = self.homes[step.module]
        self.stored[step.module] = {key: one.to(home) for key, one in tensors.items()}
        self.progress.update()

    def _is_solved(self, layer: nn.Module) -> bool:
        return self.steps[layer][0].module in self.stored

    def _decoded(self, layers: list[nn.Module]) -> dict[nn.Module, Tensors]:
        """The weights of those that are solved, to take the place of their own."""
        solved = filter(self._is_solved, layers)
        return {layer: dict(map(self._weight, self.steps[layer])) for layer in solved}

    def _weight(self, step: Step) -> tuple[str, Tensor]:
        layer, format, shape = step.module, _format(step), shape_of(step.module)
        key = layer.key if isinstance(layer, DenseStack) else "weight"
        own: Any = _callee(step)._parameters[key]
        tensors = {key: one.to(own.device) for key, one in self.stored[layer].items()}
        weight = format.dequantize(tensors, format.padded(shape))[:, : shape[1]].to(own.dtype)
        if isinstance(layer, DenseStack) and layer.is_transposed:
            return key, weight.reshape(layer.stacked_shape).mT.contiguous()
        return key, weight.T if is_conv1d(layer) else weight.reshape(own.shape)


def _sampled(
    layer: nn.Module, lessons: Iterable[tuple[Replay, Replay]], weights: Weights
) -> Iterator[Pair]:
    for dense, ours in lessons:
        expected = dense.trace().get(layer, [])
        for index, sample in enumerate(ours.sample(layer, weights, expected)):
            yield sample, expected[index] if index < len(expected) else None


def _callee(step: Step) -> nn.Module:
    return step.module.owner if isinstance(step.module, DenseStack) else step.module


def _format(step: Step) -> Format:
    assert step.format is not None
    return step.format


def _bytes(samples: Samples) -> int:
    return stored_bytes(one for one in tree_leaves(list(samples.values())) if one is not None)
