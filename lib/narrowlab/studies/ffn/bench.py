"""One FFN or linear layer at one width, with all its contenders."""

from copy import deepcopy
from functools import cache, lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.executed import Forward, compiled, eager
from narrowlab.bench.peers import PEERS
from narrowlab.bench.runner import Checked, Entry, Skipped, Workload, Wrong
from narrowlab.bench.timing import Call, Copies
from narrowlab.formats.registry import resolve
from narrowlab.formats.weight_only import packed
from narrowlab.nn.ffn import QuantFFN
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops import weight_only_linear
from narrowlab.ops.dispatch import NotApplicable, trace
from narrowlab.ops.weight_only.reference import activate
from narrowlab.results.qualification import AUTO, VARIANTS
from narrowlab.studies.ffn.parameters import Parameters, Problem

LEAST_COSINE = 0.9999
TOLERANCE = 2**-6  # a cosine cannot see a wrong scale
LEFT_OUT = "left out, since it compiles for each case; set thorough to include it"


class Chain(nn.Module):
    """One layer, or two around an activation, each a launch of its own."""

    def __init__(self, parts: list[nn.Module], op: str) -> None:
        super().__init__()
        self.op, self.first = op, parts[0]
        self.last = parts[1] if len(parts) == 2 else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        return y if self.last is None else self.last(activate(y, self.op))


@lru_cache(maxsize=1)  # neighbouring cases differ in M and width alone
def _dense(
    matrices: tuple[tuple[int, int], ...], seed: int, device: torch.device, dtype: torch.dtype
) -> list[nn.Linear]:
    generator = torch.Generator(device).manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return (0.02 * torch.randn(shape, device=device, generator=generator)).to(dtype)

    is_ffn = len(matrices) == 2
    return [layers.frozen_linear(draw(n, k), draw(n) if is_ffn else None) for n, k in matrices]


@lru_cache(maxsize=4)
def _quantized(dense: nn.Linear, bits: int) -> nn.Module:
    return layers.converted(dense, resolve(f"w{bits}a16"))


@cache
def _compiled(problem: Problem) -> Forward:
    return compiled("max-autotune-no-cudagraphs")


def forget() -> None:
    """Free what cases share, for a run that had no worker to take it along."""
    for shared in (_dense, _quantized, _compiled):
        shared.cache_clear()


def _ours(impl: str, model: nn.Module, x: Tensor) -> Tensor:
    if impl == AUTO:
        return model(x)
    if isinstance(model, QuantLinear):
        return weight_only_linear(x, packed(model.tensors), impl=impl)
    return model(x, impl=impl)


class Bench:
    def __init__(self, parameters: Parameters, problem: Problem, bits: int) -> None:
        self.problem, self.bits, self.thorough = problem, bits, parameters.thorough
        device, dtype = parameters.torch_device, parameters.torch_dtype
        self.dense = _dense(tuple(problem.matrices), parameters.seed, device, dtype)
        generator = torch.Generator().manual_seed(parameters.seed + 1)
        self.x = parameters.place(
            0.1 * torch.randn(problem.m, problem.widths[0], generator=generator)
        )
        self.original = self._exact([layer.weight.float() for layer in self.dense])
        self.built: dict[str, tuple[Copies[nn.Module], Tensor]] = {}

    def check(self, entry: Entry) -> Checked:
        name, forward = entry.contender, self._forward(entry)
        owner = AUTO if name in VARIANTS else name  # our variants read the same weights
        if owner not in self.built:
            model, weights = self._build(owner)
            self.built[owner] = Copies(partial(deepcopy, model), model), self._exact(weights)
        copies, expected = self.built[owner]
        try:
            with trace() as ran:
                y = layers.inference(forward, copies[0], self.x)
        except NotApplicable as error:
            raise Skipped(str(error)) from None

        def call(copy: int) -> Call:
            # x is tiny, and in a model the previous kernel has just left it in the cache.
            return partial(layers.inference, forward, copies[copy], self.x)

        stored = resident_bytes(copies[0]) + self.x.nbytes
        flops = 2.0 * self.problem.m * sum(n * k for n, k in self.problem.matrices)
        return Checked(
            impl=str(ran) or (name if name in PEERS else "torch"),
            metrics=self._errors(y, expected) | {"bytes_read": stored},
            workload=Workload(call, stored, y.nbytes, {16: flops}),
        )

    def _forward(self, entry: Entry) -> Forward:
        op, name = self.problem.op, entry.contender
        is_key_case = op == "linear" or (op == "swiglu" and (self.problem.m == 1 or name in PEERS))
        if (entry.mode["compiled"] or name.startswith("humming")) and not (
            is_key_case or self.thorough
        ):
            raise Skipped(LEFT_OUT)
        if name in (AUTO, *VARIANTS):
            return partial(_ours, name)
        return _compiled(self.problem) if entry.mode["compiled"] else eager

    def _build(self, name: str) -> tuple[nn.Module, list[Tensor]]:
        """The contender's model, and the fp32 weights that it stands for."""
        op = self.problem.op
        if name == AUTO:
            ours = [_quantized(layer, self.bits) for layer in self.dense]
            model = (
                ours[0] if op == "linear" else QuantFFN(ours[0], ours[1], op, f"w{self.bits}a16")
            )
            return model, [layers.decoded_weight(layer) for layer in ours]
        if name in PEERS:
            built = [PEERS[name].build(layer, self.problem.m) for layer in self.dense]
            return Chain([layer for layer, _ in built], op), [weight for _, weight in built]
        return Chain(list(self.dense), op), [layer.weight.float() for layer in self.dense]

    def _exact(self, weights: list[Tensor]) -> Tensor:
        biases = [None if layer.bias is None else layer.bias.float() for layer in self.dense]
        y = functional.linear(self.x.float(), weights[0], biases[0])
        if self.problem.op == "linear":
            return y
        return functional.linear(activate(y, self.problem.op), weights[1], biases[1])

    def _errors(self, y: Tensor, expected: Tensor) -> dict[str, float]:
        actual, exact = y.cpu().double().flatten(), expected.cpu().double().flatten()
        cosine, error = (
            float(torch.cosine_similarity(actual, exact, 0)),
            relative_error(y, expected),
        )
        if not (cosine >= LEAST_COSINE and error <= TOLERANCE):
            raise Wrong(f"against its decoded weights: cosine {cosine:.6f}, error {error:.3g}")
        gaps = (actual - exact).abs().sort().values
        return {
            "rel_error": relative_error(y, self.original),
            "kernel_error": error,
            "cosine": cosine,
            "max_abs_error": float(gaps[-1]),
            "mean_abs_error": float(gaps.mean()),
            "p99_abs_error": float(gaps[int(0.99 * (len(gaps) - 1))]),
        }
