"""Loading a kernel of `csrc/` and launching it on torch's current stream.

The driver is called through ctypes with packed bytes, which is about as cheap as a launch from
Python gets, and shares no buffer between threads.
"""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

import torch
from torch import Tensor

from narrowlab.runtime import nvrtc
from narrowlab.runtime.device import AMPERE, HOPPER, capability, lacks

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
LAUNCH_CONFIG = struct.Struct("7IPPI4x")
# One CUlaunchAttribute, which turns programmatic stream serialization on.
OVERLAP = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))
MAX_DYNAMIC_SHARED = 8  # a CUfunction_attribute
TENSOR_MAP_BYTES = 128


@cache
def why_no_kernels(device: torch.device, needed: tuple[int, int] = AMPERE) -> str | None:
    return lacks(device, needed) or nvrtc.why_unavailable()


def type_name(dtype: torch.dtype | None) -> str:
    """As `Type` in types.cuh has it. FP8 travels as uint8."""
    dtype = torch.float8_e4m3fn if dtype == torch.uint8 else dtype
    return "ABSENT" if dtype is None else str(dtype).removeprefix("torch.").upper()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` if it is contiguous and starts on a multiple of 16 bytes; else a copy that is."""
    if tensor.data_ptr() % 16 or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), index))
    return context


@contextmanager
def _context(index: int) -> Iterator[None]:
    if index == torch.cuda.current_device():  # a new thread, such as autograd's, has none yet
        _check(_driver().cuCtxSetCurrent(_primary_context(index)))
    _check(_driver().cuCtxPushCurrent_v2(_primary_context(index)))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(None)


class Kernel:
    """The function `name` of `csrc/{name}.cu`, which takes one struct.

    With `overlaps`, it may start before the previous kernel ends, and must wait for it itself.
    `shared_bytes` is its dynamic shared memory.
    """

    def __init__(
        self,
        name: str,
        defines: nvrtc.Defines,
        device: torch.device,
        threads: int,
        overlaps: bool,
        shared_bytes: int = 0,
    ) -> None:
        self.index, self.block = device.index, (1, threads, 1, 1, shared_bytes)
        self.attributes = ctypes.addressof(OVERLAP), overlaps and capability(device) >= HOPPER
        binary, driver = nvrtc.cubin(name, defines, capability(device)), _driver()
        module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        with _context(self.index):
            _check(driver.cuModuleLoadData(ctypes.byref(module), binary))
            _check(driver.cuModuleGetFunction(ctypes.byref(self.function), module, name.encode()))
            _check(driver.cuFuncSetAttribute(self.function, MAX_DYNAMIC_SHARED, shared_bytes))
        self._launch = driver.cuLaunchKernelEx

    def launch(self, blocks_x: int, blocks_y: int, arguments: bytes) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        config = LAUNCH_CONFIG.pack(blocks_x, blocks_y, *self.block, stream, *self.attributes)
        parameters = ctypes.byref(ctypes.c_char_p(arguments))
        if self._launch(config, self.function, parameters, None):
            # This thread has another context current, or none yet. A real error will repeat.
            with _context(self.index):
                _check(self._launch(config, self.function, parameters, None))


@lru_cache(maxsize=4096)
def tensor_map(pointer: int, index: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    """Describes a matrix of bytes to Hopper's copy engine, on the GPU with that `index`.

    The engine moves boxes of `box_rows` by 128 bytes, swizzled as the tensor cores read them.
    """
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = -ctypes.addressof(buffer) % TENSOR_MAP_BYTES
    sizes, strides = struct.pack("2Q", row_bytes, rows), struct.pack("Q", row_bytes)
    box, steps = struct.pack("2I", 128, box_rows), struct.pack("2I", 1, 1)
    uint8, rank, options = 0, 2, (0, 3, 3, 0)  # no interleave, 128-byte swizzle, 256 into L2, zeros
    with _context(index):
        target, address = ctypes.byref(buffer, start), ctypes.c_void_p(pointer)
        encode = _driver().cuTensorMapEncodeTiled
        _check(encode(target, uint8, rank, address, sizes, strides, box, steps, *options))
    return buffer.raw[start : start + TENSOR_MAP_BYTES]
