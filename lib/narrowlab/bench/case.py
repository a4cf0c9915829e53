"""One case of a study, in the process that measures: it builds each entry, and checks it."""

import inspect
import random
import time
import zlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from narrowlab.bench import layers, memory, state
from narrowlab.bench.checksum import outside
from narrowlab.bench.executed import Forward, Products, compiled, eager
from narrowlab.bench.runner import Checked, Entry, Skipped, Wrong
from narrowlab.bench.runner.cases import Workload
from narrowlab.bench.timed import Timed, Warm, held, held_bytes
from narrowlab.bench.timing import Copies
from narrowlab.formats.registry import resolve
from narrowlab.nn.storage import leaves, storage_id
from narrowlab.ops.dispatch import NotApplicable, trace
from narrowlab.results.schema import BASELINES, CONTROL, Labels
from narrowlab.runtime.device import synchronize

Built = TypeVar("Built")
UNCOPIED = "it reads tensors that are not its arguments, and those stay in the cache"


class Case:
    """The first argument of a study's function. Every entry starts from the same random state."""

    name: str  # of the contender that is being built
    mode: Labels

    def __init__(self, function: Any, named: dict[str, Any], control: str, parameters: Any) -> None:
        self.parameters, self.seed = parameters, parameters.seed
        self.device, self.dtype = parameters.torch_device, parameters.torch_dtype
        self._function, self._contenders, self._control = function, named, control
        self._shared: dict[Hashable, Any] = {}
        self._copies: dict[int, Copies[Any]] = {}
        self._baseline_output: Any = None

    def place(self, value: Any) -> Any:
        """A tensor or module on the run's device, with its floats in the run's dtype."""
        if isinstance(value, nn.Module):
            return value.to(self.device, self.dtype).eval().requires_grad_(False)
        return value.to(self.device, self.dtype if value.is_floating_point() else value.dtype)

    def randn(self, *shape: int) -> Tensor:
        """N(0, 1), the same for every contender and on every device."""
        return self.place(torch.randn(*shape))

    def generator(self, offset: int = 0, device: Any = None) -> torch.Generator:
        return torch.Generator(device or self.device).manual_seed(self.seed + offset)

    def shared(self, build: Callable[..., Built], *arguments: Any) -> Built:
        """`build(*arguments)`, made once for all the entries of this case."""
        key = build, *(x if type(x) in (int, float, str, tuple) else id(x) for x in arguments)
        if key not in self._shared:
            with state.preserved_generators(self.device):  # or later entries would draw otherwise
                self._seed(zlib.crc32(getattr(build, "__name__", "").encode()))
                self._shared[key] = build(*arguments), arguments  # which keeps their ids taken
        return self._shared[key][0]

    def quantized(self, dense: nn.Module, format: Any) -> nn.Module:
        """A copy of `dense` with every linear layer in `format`. Skips one that cannot run here."""
        if format is None or format in BASELINES.values():
            return dense
        format = resolve(format)
        copies = layers.copies_of(layers.converted(dense, format), dense, format)
        return self._copies.setdefault(id(copies[0]), copies)[0]

    def each(self, build: Callable[..., Any], *arguments: Any) -> Copies[Any]:
        """For `Timed`: what `build` makes of each copy of `arguments`, outside the timing."""
        indices = count()
        return Copies(lambda: build(*map(partial(self._copy, next(indices)), arguments)))

    def check(self, entry: Entry) -> Checked:
        self.name = self._control if entry.contender == CONTROL else entry.contender
        self.mode, contender = entry.mode, self._contenders[self.name]
        self._seed(0)
        try:
            with torch.no_grad():
                made = self._function(self, contender)
                if isinstance(made, Timed):
                    return self._prepared(made, contender, entry)
        except NotApplicable as error:
            raise Skipped(str(error)) from None
        if not isinstance(made, Checked):
            raise TypeError(f"a study must return bench.Timed(...), not {type(made).__name__}")
        return made

    def _prepared(self, timed: Timed, contender: Any, entry: Entry) -> Checked:
        forward: Forward = eager
        checked, output = self._verified(timed, forward)  # what fails here is not worth compiling
        if entry.mode.get("compiled"):
            with layers.library_limits(contender, "whole-graph compilation"):
                checked, output = self._verified(timed, forward := timed.compiler or compiled())

        parts, step = timed.parts, timed.step  # so that what was expected can be freed

        def call(copy: int) -> Callable[[], Any]:
            return _call(step, forward, [self._copy(copy, part) for part in parts])

        read = held_bytes(timed.parts) if timed.bytes_read is None else timed.bytes_read
        written = held_bytes(output) if timed.bytes_written is None else timed.bytes_written
        checked.metrics |= {"bytes_read": read, "bytes_moved": read + written}
        if timed.peak:
            checked.metrics["peak_bytes"] = read + memory.extra_peak_bytes(call(0), self.device)
            checked.flags += [memory.SAMPLED] * (not memory.is_exact(self.device))
        elif memory.is_exact(self.device):
            checked.metrics["call_bytes"] = memory.extra_peak_bytes(call(0), self.device)
        if inspect.isfunction(parts[0]) and list(held(outside(parts[0]), depth=1)):
            checked.flags.append(UNCOPIED)
        flops = timed.flops if isinstance(timed.flops, dict) else {_narrowest(timed): timed.flops}
        checked.workload = Workload(call, max(read, 1), written, flops) if entry.timed else None
        return checked

    def _verified(self, timed: Timed, forward: Forward) -> tuple[Checked, Any]:
        """The calls get inputs of their own, so a faulty one cannot spoil another contender's."""
        parts = [self._copy(0, part) for part in timed.parts]
        inputs = [at for at, part in enumerate(timed.parts) if type(part) is Tensor]
        spares = [_cloned(part) if at in inputs else part for at, part in enumerate(parts)]
        call = _call(timed.step, forward, spares)
        synchronize(self.device)
        with nullcontext() if timed.checked else trace() as ran:
            start, output = time.perf_counter(), call()
            synchronize(self.device)
            first_call_us = (time.perf_counter() - start) * 1e6
        if timed.expect is None and not (timed.check or timed.checked):
            timed.expect = self._baseline(output)
        timed.verify(output)
        metrics = timed.verify(output := call())  # a repeat may take a shorter way, the timed one
        returned = {storage_id(one) for one in held(output) if isinstance(one, Tensor)}
        for at in inputs:
            if storage_id(spares[at]) not in returned and not _same_bits(spares[at], parts[at]):
                raise Wrong("it overwrote its input; a buffer for it to write goes in bench.Warm")
        if known := timed.checked:
            return replace(known, metrics=known.metrics | metrics, flags=[*known.flags]), output
        assert ran
        impl = str(ran) or timed.impl or ("inductor" if forward is not eager else "")
        if not impl:
            with torch.compiler.set_stance("force_eager"), Products(poison=True) as products:
                poisoned = call()
            timed.verify(poisoned)
            name = getattr(parts[0], "__name__", type(parts[0]).__name__)
            impl = ", ".join(products.names) or name
        metrics["first_call_us"] = round(first_call_us, 1)
        return Checked(impl, ran.emulated, metrics), output

    def _baseline(self, output: Any) -> Any:
        if self._baseline_output is None:
            if self.name != next(iter(self._contenders)):
                raise Skipped("it has no expect, and the baseline gave nothing to check against")
            if output is None:
                raise TypeError("the function must return its output, so that it can be checked")
            self._baseline_output = deepcopy(output)
        return self._baseline_output

    def _copy(self, index: int, part: Any) -> Any:
        if isinstance(part, Warm | Copies):
            return part.value if isinstance(part, Warm) else part[index]
        if not list(held(part)):
            return part
        make = partial(_cloned if type(part) is Tensor else deepcopy, part)
        return self._copies.setdefault(id(part), Copies(make, part))[index]

    def _seed(self, offset: int) -> None:
        seed = self.seed + offset
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


def _call(step: Any, forward: Forward, parts: list[Any]) -> Callable[[], Any]:
    if step:
        return partial(step, forward, *parts)
    return partial(parts[0], *parts[1:]) if forward is eager else partial(forward, *parts)


def _cloned(tensor: Tensor) -> Tensor:
    """With its strides, which `clone` keeps only if there are no gaps."""
    copy = tensor.detach().clone()
    copy = copy if copy.stride() == tensor.stride() else deepcopy(tensor.detach())
    return copy.requires_grad_(tensor.requires_grad)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(one.contiguous().flatten().view(torch.uint8) for one in (a, b)))


def _narrowest(timed: Timed) -> int:
    """The operand width that is the most favourable to a call, for its floor."""
    bits = [16]
    for one in held(timed.parts):
        modules = list(one.modules()) if isinstance(one, nn.Module) else []
        bits += [getattr(getattr(module, "format", None), "operand_bits", 16) for module in modules]
        if not any(hasattr(module, "format") for module in modules):
            tensors = [*one.parameters(), *one.buffers()] if isinstance(one, nn.Module) else [one]
            bits += [8 * leaf.element_size() for tensor in tensors for leaf in leaves(tensor)]
    return min(bits)
