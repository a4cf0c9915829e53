"""Compile Triton launches for a GPU that is not here, instead of running them."""

from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return -self.architecture  # keys Triton's kernel cache, clear of any real device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@contextmanager
def compiled_for(architecture):
    """Collect the kernels that launches on CPU tensors would have run on `architecture`."""
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernels.append(run(self, *args, grid=grid, warmup=True, **options))

    facts = {
        "capability": lambda device: divmod(architecture, 10),
        "multiprocessors": lambda _: 132,
    }
    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu(architecture)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple("narrowlab.ops.tokens.triton_fused", **facts),
        mock.patch("narrowlab.ops.gemm.triton_tma.multiprocessors", facts["multiprocessors"]),
    ):
        yield kernels
