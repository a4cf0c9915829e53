"""One packed weight at one number of rows, with all its contenders."""

import time
from copy import deepcopy
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.bench.executed import compiled, eager
from narrowlab.bench.runner import Checked, Entry, Workload, Wrong
from narrowlab.bench.timing import Call, Copies
from narrowlab.formats.codebook import encode_rows
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops import codebook
from narrowlab.ops.codebook import CodebookWeight
from narrowlab.ops.codebook.public import matmul_packed_weight
from narrowlab.ops.dispatch import trace
from narrowlab.runtime.device import synchronize
from narrowlab.studies.codebook.parameters import Parameters
from narrowlab.views.codebook import DECODING, PACKED

DENSE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {2: layers.KERNEL_TOLERANCE, 4: 2**-10}  # by bytes a value; fp32 may run as TF32


class Packed(nn.Module):
    indices: Tensor
    norms: Tensor
    centroids: Tensor
    bias: Tensor | None

    def __init__(self, weight: CodebookWeight, bias: Tensor | None) -> None:
        super().__init__()
        for name in ("indices", "norms", "centroids"):
            self.register_buffer(name, getattr(weight, name))
        self.register_buffer("bias", bias)
        self.bits, self.n, self.k = weight.bits, weight.n, weight.k

    def forward(self, x: Tensor) -> Tensor:
        return matmul_packed_weight(
            x,
            self.indices,
            self.norms,
            self.centroids,
            bits=self.bits,
            out_features=self.n,
            in_features=self.k,
            bias=self.bias,
        )


class Decoding(Packed):
    def forward(self, x: Tensor) -> Tensor:
        weight = CodebookWeight(self.indices, self.norms, self.centroids, self.bits, self.n, self.k)
        return functional.linear(x, codebook.decode(weight, x.dtype), self.bias)


def gaussian(rows: int, columns: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(rows, columns, device=device, generator=generator)


@lru_cache(maxsize=1)  # neighbouring cases differ in their rows alone
def _weight(bits: int, n: int, k: int, seed: int, device: torch.device) -> CodebookWeight:
    """Gaussian rows look the same in every basis, so they need no rotation."""
    original = 0.02 * gaussian(n, k, seed, device)
    norms = original.norm(dim=1)
    indices, centroids = encode_rows(original, norms, bits)
    return CodebookWeight(indices, norms.bfloat16(), centroids, bits, n, k)


forget = _weight.cache_clear


class Bench:
    def __init__(self, parameters: Parameters, bits: int, m: int) -> None:
        n, k, seed = parameters.out_features, parameters.in_features, parameters.seed
        device, self.dtype = parameters.torch_device, parameters.torch_dtype
        self.weight = _weight(bits, n, k, seed, device)
        self.x = parameters.place(gaussian(m, k, seed + 1, device))
        self.bias = (
            parameters.place(gaussian(1, n, seed + 2, device)[0]) if parameters.bias else None
        )
        self.decoded = codebook.decode(self.weight, torch.float32, impl="reference")
        self.exact = codebook.linear(self.x.float(), self.weight, self.bias, impl="reference")

    def check(self, entry: Entry) -> Checked:
        dtype = DENSE.get(entry.contender, self.dtype)
        model, x = self._build(entry.contender, dtype), self.x.to(dtype)
        forward = compiled() if entry.mode["compiled"] else eager
        synchronize(x.device)
        with trace() as ran:
            start = time.perf_counter()
            y = layers.inference(forward, model, x)
            synchronize(x.device)
            first_call_us = (time.perf_counter() - start) * 1e6
        copies = Copies(partial(deepcopy, (model, x)), (model, x))

        def call(copy: int) -> Call:
            return partial(layers.inference, forward, *copies[copy])

        sizes = {"dense_bytes": self.decoded.numel() * dtype.itemsize}
        if isinstance(model, Packed):
            sizes |= {f"{name}_bytes": part.nbytes for name, part in model.named_buffers()}
        threads = {"threads": torch.get_num_threads()} if x.is_cpu else {}
        flops = 2.0 * len(x) * self.decoded.numel()
        return Checked(
            impl=str(ran) or "torch",
            metrics={
                "first_call_us": round(first_call_us, 1),
                **self._errors(y),
                **sizes,
                **threads,
            },
            workload=Workload(call, resident_bytes(model) + x.nbytes, y.nbytes, {16: flops}),
        )

    def _build(self, name: str, dtype: torch.dtype) -> nn.Module:
        if name in (PACKED, DECODING):
            return (Packed if name == PACKED else Decoding)(self.weight, self.bias)
        bias = None if self.bias is None else self.bias.to(dtype)
        return layers.frozen_linear(self.decoded.to(dtype), bias)

    def _errors(self, y: Tensor) -> dict[str, float]:
        error, gaps = relative_error(y, self.exact), y.float() - self.exact
        if not error <= TOLERANCES[y.element_size()]:
            raise Wrong(f"it is {error:.3g} from fp32 arithmetic on the decoded weight")
        return {
            "max_abs_error": float(gaps.abs().max()),
            "rmse": float(gaps.square().mean().sqrt()),
            "rel_rmse": error,
        }
