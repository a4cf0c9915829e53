"""Process-wide settings, put back after each contender so that their order does not matter."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and to write it


def _attribute(owner: Any, name: str) -> Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _set_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _matmul_precision() -> str:
    """torch refuses to read its old switch once a newer `fp32_precision` contradicts it."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return "highest"


_cudnn: Any = torch.backends.cudnn
_mkldnn: Any = torch.backends.mkldnn
# Each of these can change those after it, and so is put back before them.
FP32_PRECISIONS = (
    torch.backends,
    *(_cudnn, torch.backends.cuda.matmul, _cudnn.conv, _cudnn.rnn),
    *(_mkldnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn),
)
FLAGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (_matmul_precision, torch.set_float32_matmul_precision),
    *(_attribute(owner, "fp32_precision") for owner in FP32_PRECISIONS),
    _attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.mkldnn, "enabled"),
]


def _compiler(module: str) -> Setting:
    """Imported when read: that takes seconds, and only the process that measures needs it."""

    def restore(saved: dict[str, Any]) -> None:
        config = import_module(module)
        for name, value in config.get_config_copy().items():
            if name in saved and value != saved[name]:
                setattr(config, name, saved[name])

    return lambda: import_module(module).get_config_copy(), restore


SLOW_TO_READ: list[Setting] = [
    _compiler("torch._inductor.config"),
    _compiler("torch._dynamo.config"),
    (lambda: dict(os.environ), _set_environment),
]


@contextmanager
def _restoring(settings: list[Setting]) -> Iterator[None]:
    saved = [read() for read, _ in settings]
    try:
        yield
    finally:
        for (read, write), value in zip(settings, saved, strict=True):
            if read() != value:
                write(value)


@contextmanager
def preserved_flags() -> Iterator[None]:
    """torch's flags alone: quick enough to go around every sample."""
    with _restoring(FLAGS):
        yield


@contextmanager
def preserved_generators(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Flags, compiler settings, environment variables and random generators."""
    with _restoring(FLAGS + SLOW_TO_READ), preserved_generators(device):
        yield


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """torch's number of threads, here and in any worker that starts meanwhile."""
    with _restoring([*FLAGS, (lambda: dict(os.environ), _set_environment)]):
        if count:
            torch.set_num_threads(count)
            os.environ.update(
                OMP_NUM_THREADS=str(count), MKL_NUM_THREADS=str(count), MKL_DYNAMIC="false"
            )
        yield
