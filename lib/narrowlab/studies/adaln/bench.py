"""One producer at one size, with all its contenders."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.executed import compiled, eager, launches_of
from narrowlab.bench.runner import Checked, Entry, Skipped, Workload, Wrong
from narrowlab.bench.timing import Call, Copies
from narrowlab.ops import Activations
from narrowlab.ops.dispatch import trace
from narrowlab.studies.adaln.chains import Producer
from narrowlab.studies.adaln.parameters import CHUNKS, Parameters, Problem
from narrowlab.views.adaln import CAST, CHAIN, FUSED, RAW

ERROR_ALLOWANCE = 1.1  # over the reference's own distance from unrounded arithmetic
FP32_ERROR = 1e-6


def _tensors(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, list | tuple) else [result]
    return [part for part in parts if isinstance(part, Tensor)]


class Bench:
    def __init__(self, parameters: Parameters, problem: Problem) -> None:
        self.problem, self.producer = problem, Producer(parameters, problem)
        device, is_six_way = parameters.torch_device, problem.producer == "six_way"
        shape = (problem.rows, *[CHUNKS] * is_six_way, problem.dim)
        x = torch.randn(
            shape, device=device, generator=torch.Generator(device).manual_seed(parameters.seed)
        )
        self.x = x if is_six_way else parameters.place(0.75 * x)
        self.producers = Copies(partial(deepcopy, self.producer), self.producer)
        self.inputs = Copies(self.x.clone, self.x)
        op, arguments, options = self.producer.arguments(self.x)
        self.out = op(*arguments, **options)  # every call writes here, as it would in a model
        with trace(reference_only=True):
            self.reference = self._fused(0, preallocated=False)()
        self.exact = self.producer.modulated(self.x)
        if self.producer.layers:
            weights = map(layers.decoded_weight, self.producer.layers)
            self.exact = torch.stack([self.exact @ weight.T for weight in weights])

    def check(self, entry: Entry) -> Checked:
        name, read = entry.contender, self.x.nbytes + self.producer.bytes_read()
        written = sum(part.nbytes for part in _tensors(self.reference))
        flops = 2.0 * self.problem.rows * self.problem.dim**2 * len(self.producer.layers)
        if (
            name not in (FUSED, RAW)
            and self.x.is_mps
            and (name != CHAIN or self.problem.out_format)
        ):
            raise Skipped("MPS has no FP8 type")
        call: Callable[[int], Call]
        if name == FUSED:
            checked, call = self._check_fused(), self._fused
        elif name == RAW:
            checked, call = self._check_raw(), self._raw
        elif name == CHAIN:
            call = partial(self._chain, compiled() if entry.mode["compiled"] else eager)
            checked = Checked("torch", metrics=self._errors(call(0)()))
        else:
            checked, call, read, flops = Checked(f"torch {CAST}"), self._cast, self.x.nbytes, 0
            written = self._cast(0)().nbytes
        checked.metrics["bytes_moved"] = read + written
        checked.workload = Workload(call, read, written, {8: flops} if flops else {})
        return checked

    def _fused(self, copy: int, preallocated: bool = True) -> Callable[[], Any]:
        producer = self.producers[copy]
        op, arguments, options = producer.arguments(self.inputs[copy])
        produce = partial(op, *arguments, **options, out=self.out if preallocated else None)

        def with_layers() -> list[Tensor]:
            made = produce()
            return [layer(made) for layer in producer.layers]

        return with_layers if producer.layers else produce

    def _raw(self, copy: int) -> Call:
        (launch,) = launches_of(self._fused(copy))
        return launch

    def _chain(self, forward: Any, copy: int) -> Callable[[], Any]:
        return partial(layers.inference, forward, self.producers[copy], self.inputs[copy])

    def _cast(self, copy: int) -> Callable[[], Tensor]:
        """To what the producer's input is usually narrowed to."""
        is_six_way = self.problem.producer == "six_way"
        return partial(self.inputs[copy].to, torch.bfloat16 if is_six_way else torch.float8_e4m3fn)

    def _check_fused(self) -> Checked:
        with trace() as ran:
            result = self._fused(0)()
        metrics = self._errors(result)
        if isinstance(result, Activations):
            metrics["codes_differing"] = differing = int(
                (result.codes != self.reference.codes).sum()
            )
            if result.format == "fp8" and differing > max(8, self.x.numel() / 100_000):
                raise Wrong(f"{differing} of its FP8 codes differ from the reference")
        return Checked(str(ran), ran.emulated, metrics)

    def _check_raw(self) -> Checked:
        """The bare launch and the wrapper must give the same bits, eagerly and in a graph."""
        if not launches_of(self._fused(0)):
            raise Skipped("no CUDA kernel runs here, so there is no launch to time")
        expected = [part.clone() for part in _tensors(self.out)]
        for call in (self._raw(0), self._fused(0)):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                call()
            for run in (call, graph.replay):
                for part in _tensors(self.out):
                    part.fill_(1)
                run()
                if not all(map(torch.equal, _tensors(self.out), expected)):
                    raise Wrong("the launch and the wrapper, eager and in a graph, differ")
        return Checked("cuda, bit-identical to the wrapper", metrics=self._errors(self.out))

    def _errors(self, result: Any) -> dict[str, float]:
        error, usual = (
            relative_error(self._values(one), self.exact) for one in (result, self.reference)
        )
        if not error <= ERROR_ALLOWANCE * usual + FP32_ERROR:
            raise Wrong(f"its error is {error:.3g}, and the reference's is {usual:.3g}")
        return {"rel_error": error}

    def _values(self, result: Any) -> Tensor:
        if isinstance(result, list) and self.problem.out_format and not self.producer.layers:
            result = self.producer.as_activations(result)
        if isinstance(result, Activations):
            return result.dequantize()
        return torch.stack(_tensors(result)).view(self.exact.shape)
