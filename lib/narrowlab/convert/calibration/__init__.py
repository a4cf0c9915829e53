"""Choosing codes by what a model does on real inputs. docs/calibration.md has the method.

Each batch runs twice, through the dense model and through the quantized one, and all of them cross
one block at a time. The model itself is left as it was.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm.auto import tqdm

from narrowlab.convert.calibration.batches import calls_of
from narrowlab.convert.calibration.lockstep import Pass, blocks_of, in_lockstep
from narrowlab.convert.calibration.moments import Moments
from narrowlab.convert.calibration.patching import evaluating, lent_to
from narrowlab.convert.calibration.replay import Replay, Samples
from narrowlab.convert.calibration.rounding import round_layers
from narrowlab.convert.planning import Step
from narrowlab.formats.base import Format, Tensors
from narrowlab.nn.dense import is_conv1d, shape_of, weight_of
from narrowlab.nn.storage import stored_bytes
from narrowlab.runtime.device import without_autocast

QUIET_S = 2  # before the progress bar shows
KEPT_BYTES = 2**31  # of a block's dense activations; those beyond are computed again


def calibrate(
    model: nn.Module, steps: list[Step], calibration: Any, device: torch.device | None
) -> dict[nn.Module, Tensors]:
    """The stored tensors of those of the `steps` whose layers the model calls."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(evaluating(model))
        calls = calls_of(model, calibration)
        # A layer that is called from outside its block is a block too.
        blocks = list(dict.fromkeys([*blocks_of(model), *(step.module for step in steps)]))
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
        return calibrator.stored


class Calibrator:
    def __init__(self, steps: list[Step], device: torch.device | None, progress: Any) -> None:
        self.steps, self.device, self.progress = (
            {one.module: one for one in steps},
            device,
            progress,
        )
        self.homes = {layer: weight_of(layer).device for layer in self.steps}
        self.stored: dict[nn.Module, Tensors] = {}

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
            weights = {layer: self._decoded(layer) for layer in layers if layer in self.stored}
            for stage, calls in self._stages(lessons) if len(weights) < len(layers) else ():
                self._solve(stage, calls, lessons, weights)
                weights |= {layer: self._decoded(layer) for layer in stage if layer in self.stored}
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
            if layer not in self.stored:
                key = layer if isinstance(layer, nn.Conv2d) else tuple(seen)
                stages.setdefault(key, ([], len(seen)))[0].append(layer)
        return list(stages.values())

    def _solve(
        self,
        stage: list[nn.Module],
        calls: int,
        lessons: Iterable[tuple[Replay, Replay]],
        weights: dict[nn.Module, Tensor],
    ) -> None:
        moments, steps = Moments(stage, calls), [self.steps[layer] for layer in stage]
        for dense, ours in lessons:
            expected = dense.trace().get(stage[0], [])
            seen = ours.sample(stage[0], weights, expected)
            for index, sample in enumerate(seen):
                moments.add(sample, expected[index] if index < len(expected) else None)
        if not moments.rows:
            return
        if not moments.is_finite():
            raise ValueError(
                f"the input of {steps[0].label} holds NaN or infinity on the calibration batches; "
                "nothing was converted"
            )
        aims, hessian = moments.conclude()
        del moments  # which holds as much again as the Hessian
        for format in dict.fromkeys(map(_format, steps)):
            members = [at for at, step in enumerate(steps) if step.format == format]
            joined = [steps[at].is_joined for at in members]
            solved = round_layers(format, [aims[at] for at in members], joined, hessian)
            for at, tensors in zip(members, solved, strict=True):
                home = self.homes[stage[at]]
                self.stored[stage[at]] = {key: one.to(home) for key, one in tensors.items()}
        self.progress.update(len(stage))

    def _decoded(self, layer: nn.Module) -> Tensor:
        """In the shape and dtype of the layer's own weight."""
        format, own, shape = (
            _format(self.steps[layer]),
            layer._parameters["weight"],
            shape_of(layer),
        )
        assert own is not None
        tensors = {key: one.to(own.device) for key, one in self.stored[layer].items()}
        weight = format.dequantize(tensors, format.padded(shape))[:, : shape[1]].to(own.dtype)
        return weight.T if is_conv1d(layer) else weight.reshape(own.shape)


def _format(step: Step) -> Format:
    assert step.format is not None
    return step.format


def _bytes(samples: Samples) -> int:
    return stored_bytes(one for one in tree_leaves(list(samples.values())) if one is not None)
