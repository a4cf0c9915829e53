"""Running one block again and again on one batch, to see what its layers get."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowlab.convert.calibration.batches import Call, copied
from narrowlab.convert.calibration.lockstep import Stop, blamed_on
from narrowlab.convert.calibration.patching import intercepted, replaced
from narrowlab.convert.calibration.samples import Sample

Samples = dict[nn.Module, list[Sample]]  # in the order of the layers' first calls
Weights = Mapping[nn.Module, dict[str, Tensor]]  # to use in place of the layers' own
SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


class Enough(BaseException):
    """Ends a replay that has seen what it came for."""


class Watched(Tensor):
    """A layer's output, which reports the tensor that it is added to."""

    report: Callable[[Tensor | None], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for own, other in (args, args[::-1]) if func in SUMS and len(args) == 2 else ():
                is_alike = isinstance(other, Tensor) and not kwargs
                if isinstance(own, Watched) and is_alike and own.shape == other.shape:
                    own.report(other.clone())
            result = func(*args, **kwargs or {})
            if isinstance(result, Watched) and func.__name__.endswith("_"):
                result.report = lambda _: None  # changed in place, so no longer the output
            return result


class Replay:
    """Outputs of layers that will not change are kept, if there is room, to be used again."""

    def __init__(
        self, stop: Stop, layers: Collection[nn.Module], device: torch.device | None
    ) -> None:
        self.stop, self.layers, self.device = stop, layers, device
        self.keeps = True
        self._outputs: dict[tuple[nn.Module, int], Tensor] = {}
        self._samples: Samples | None = None

    def forget(self) -> None:
        self.keeps, self._outputs, self._samples = False, {}, None

    def trace(self) -> Samples:
        """Every call of the dense layers. Those that share an input share the very tensor."""
        if (samples := self._samples) is None:
            samples = self._watch({}, self.layers, {}, self.layers)
        if self.keeps:
            self._samples = samples
        return samples

    def sample(self, layer: nn.Module, weights: Weights, dense: list[Sample]) -> list[Sample]:
        """The calls of `layer`, which `dense` foretells, when others have their new `weights`."""
        return self._watch(weights, [layer], {layer: dense}, weights).get(layer, [])

    def finish(self, weights: Weights) -> Any:
        """The block's output, where its input came from. Now it may change its arguments."""
        counts: dict[nn.Module, int] = defaultdict(int)

        def run(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
            counts[layer] += 1
            known = self._outputs.pop((layer, counts[layer]), None)
            return _output(layer, forward, weights, args, kwargs) if known is None else known

        if self.device is None:
            return self._run(self.stop.call, run)
        home = next(one for one in tree_leaves(self.stop.call) if isinstance(one, Tensor)).device
        output = self._run(copied(self.stop.call, self.device), run)
        return tree_map_only(Tensor, lambda one: one.to(home), output)

    def _watch(
        self,
        weights: Weights,
        watched: Collection[nn.Module],
        foretold: Samples,
        settled: Collection[nn.Module],
    ) -> Samples:
        samples: Samples = {}
        counts: dict[nn.Module, int] = defaultdict(int)
        inputs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # the originals keep their ids
        is_final = self.keeps  # until a layer runs that has yet to change

        def run(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal is_final
            counts[layer] += 1
            is_final &= layer in settled
            (x, *others), key = (*args, *kwargs.values()), (layer, counts[layer])
            expected = foretold.get(layer, [])
            like = expected[-1] if counts[layer] == len(expected) else None
            is_last = like is not None and like.x.shape == x.shape
            if like is not None and is_last:  # nothing that matters depends on its output
                y = like.y
            elif (known := self._outputs.get(key)) is not None:
                y = known
            else:
                y = _output(layer, forward, weights, args, kwargs).as_subclass(Tensor)
                if is_final:
                    self._outputs[key] = y
            if layer not in watched:
                return y.clone()
            if (identity := (id(x), x._version)) not in inputs:
                inputs[identity] = x, x.as_subclass(Tensor).clone()
            calls = samples.setdefault(layer, [])
            calls.append(
                Sample(inputs[identity][1], y, None, next(filter(_is_index, others), None))
            )
            index = len(calls) - 1

            def report(residual: Tensor | None) -> None:
                calls[index] = calls[index]._replace(residual=residual)
                if is_last:
                    raise Enough

            if like is not None and is_last and like.residual is None:
                raise Enough
            output = y.clone().as_subclass(Watched)
            output.report = report
            return output

        with suppress(Enough):
            self._run(copied(self.stop.call, self.device), run)
        return samples

    def _run(self, call: Call, handler: Callable[..., Tensor]) -> Any:
        block, _, modes, batch = self.stop
        with intercepted(self.layers, handler), modes.applied(), blamed_on(batch):
            return block.forward(*call.args, **call.kwargs)


def _is_index(argument: Any) -> bool:
    return isinstance(argument, Tensor) and not argument.is_floating_point()


def _output(layer: nn.Module, forward: Any, weights: Weights, args: Any, kwargs: Any) -> Tensor:
    with replaced(layer._parameters, weights.get(layer, {})):
        return forward(*args, **kwargs)
