"""Loading a kernel of `csrc/` and launching it on torch's current stream.

The driver is called through ctypes with packed bytes, which is about as cheap as a launch from
Python gets, and shares no buffer between threads.
"""

import ctypes
import struct
from functools import cache

import torch

from narrowlab.runtime import nvrtc
from narrowlab.runtime.device import HOPPER, capability

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
LAUNCH_CONFIG = struct.Struct("7IPPI4x")
# One CUlaunchAttribute, which turns programmatic stream serialization on.
OVERLAP = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")


class Kernel:
    """The function `name` of `csrc/{name}.cu`, which takes one struct.

    With `overlaps`, it may start before the previous kernel ends, and must wait for it itself.
    """

    def __init__(
        self, name: str, defines: nvrtc.Defines, device: torch.device, threads: int, overlaps: bool
    ) -> None:
        self.index, self.threads = device.index, threads
        self.attributes = ctypes.addressof(OVERLAP), overlaps and capability(device) >= HOPPER
        binary, driver = nvrtc.cubin(name, defines, capability(device)), _driver()
        self.context, module, self.function = (ctypes.c_void_p() for _ in range(3))
        _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), self.index))
        _check(driver.cuCtxPushCurrent_v2(self.context))
        try:
            _check(driver.cuModuleLoadData(ctypes.byref(module), binary))
            _check(driver.cuModuleGetFunction(ctypes.byref(self.function), module, name.encode()))
        finally:
            driver.cuCtxPopCurrent_v2(None)
        self._launch = driver.cuLaunchKernelEx

    def launch(self, blocks_x: int, blocks_y: int, arguments: bytes) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        shape = blocks_x, blocks_y, 1, self.threads, 1, 1
        config = LAUNCH_CONFIG.pack(*shape, 0, stream, *self.attributes)
        parameters = ctypes.byref(ctypes.c_char_p(arguments))
        if self._launch(config, self.function, parameters, None):
            # This thread has another context current, or none yet. A real error will repeat.
            _check(_driver().cuCtxPushCurrent_v2(self.context))
            status = self._launch(config, self.function, parameters, None)
            _driver().cuCtxPopCurrent_v2(None)
            _check(status)
