"""Tensors that are made once and kept."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A kept tensor outlives its first caller's inference mode, stream and CUDA graph pool.

    All of those belong to a thread, so it is made on one of its own.
    """

    @cache
    def kept(*arguments: Any) -> Tensor:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make, *arguments).result()

    @wraps(make)
    def get(*arguments: Any) -> Tensor:
        return make(*arguments) if torch.compiler.is_compiling() else kept(*arguments)

    return get
