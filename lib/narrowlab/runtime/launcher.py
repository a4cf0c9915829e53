"""Recognizing a call, and running its plan. `csrc/launcher.cpp` does the same much faster."""

import ctypes
import sysconfig
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowlab.runtime import cpp, driver
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.plan import Launch, Plan, Slots
from narrowlab.runtime.stand_in import ALIGNMENT

# `Driver` in launcher.cpp
DRIVER = "LaunchKernelEx TensorMapEncodeTiled CtxGetCurrent CtxPushCurrent_v2 CtxPopCurrent_v2"


class Launcher(NamedTuple):
    signature: Callable[..., Hashable | None]
    run: Callable[[Plan, Slots], Any]
    # Both at once, given the plans and then the values. None if it finds no plan that it can run.
    repeat: Callable[..., Any] = lambda *_: None


def signature(*values: Any) -> Hashable | None:
    """All that a plan can depend on. None for a value of another kind than `_key`'s."""
    try:
        return _key(values)
    except TypeError:
        return None


def run(plan: Plan, slots: Slots) -> Any:
    """`slots` has the call's tensors, and is left with the plan's too."""
    slots += [None] * (len(plan.homes) - len(slots))
    for step in plan.steps:
        if not isinstance(step, Launch):
            step(slots)
            continue
        packed = bytearray(step.arguments)
        for at, slot in zip(step.pointers[::2], step.pointers[1::2], strict=True):
            home, offset = plan.homes[slot]
            ctypes.c_uint64.from_buffer(packed, at).value += slots[home].data_ptr() + offset
        driver.launch(step.kernel.loaded, step.grid, plan.stream(), packed, step.maps)
    return plan.result(slots)


IN_PYTHON = Launcher(signature, run)


def in_cpp(cuda: Any = None) -> Launcher:
    """With signatures of its own. `cuda` has the driver's functions. Raises `Unavailable`."""
    headers = sysconfig.get_path("include", "posix_prefix"), Path(torch.__file__).parent / "include"
    library = cpp.library("launcher", "portable", [f"-I{folder}" for folder in headers])
    cuda = cuda or ctypes.CDLL("libcuda.so.1")
    table = [ctypes.cast(getattr(cuda, f"cu{name}"), ctypes.c_void_p) for name in DRIVER.split()]
    given = Tensor.__dlpack_c_exchange_api__, Tensor, torch.dtype, Launch, driver.checked
    functions = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 6, ctypes.c_char_p)(("functions", library))
    try:
        return Launcher(*functions(*given, b"".join(map(bytes, table))))
    except ValueError as error:
        raise Unavailable(f"cannot read this torch's tensors ({error})") from None


def has_memory(tensor: Tensor) -> bool:
    """Whether it is values at an address, unlike a meta, sparse, batched or wrapping tensor."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and torch._C._has_storage(tensor) and not tensor.is_meta


def _key(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if value is None or isinstance(value, (str, int, float, torch.dtype)):
        return kind, value
    if isinstance(value, (tuple, list, dict)):
        return kind, *map(_key, value.items() if isinstance(value, dict) else value)
    if isinstance(value, Tensor) and has_memory(value):
        layout = value.shape, value.stride(), value.data_ptr() % ALIGNMENT
        return kind, value.dtype, value.device, value.requires_grad, layout
    raise TypeError(f"a {kind.__name__} has no signature")
