"""The CUDA driver, through cuda-bindings. `csrc/launcher.cpp` launches in the same way."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

TENSOR_MAP_BYTES = 128


class Loaded(NamedTuple):
    """A kernel on one GPU, with all of its launch that never changes."""

    function: int
    context: int
    gpu: int
    threads: int
    shared_bytes: int
    attributes: int  # the address of an array
    attribute_count: int
    starts: tuple[int, ...]  # of each parameter, among the packed arguments


class Boxes(NamedTuple):
    """A tensor map, which tells Hopper's copy engine how to move boxes of a matrix."""

    at: int  # among the packed arguments, where it replaces the matrix's address
    columns: int
    rows: int
    row_bytes: int
    box_columns: int
    box_rows: int
    element: int  # this and the rest are the driver's constants
    interleave: int
    swizzle: int
    promotion: int
    fill: int


@cache
def api() -> Any:
    return import_module("cuda.bindings.driver")


def checked(status: int, value: Any = None) -> Any:
    if status:
        text = api().cuGetErrorString(api().CUresult(status))[1]
        raise RuntimeError(f"CUDA error: {text.decode()}")
    return value


@cache
def map_options(itemsize: int, swizzle: int, promotion_bytes: int) -> tuple[int, ...]:
    """The end of `Boxes`. Beyond the matrix, a box holds zeros."""
    options = {
        "DataType": f"DATA_TYPE_UINT{8 * itemsize}",
        "Interleave": "INTERLEAVE_NONE",
        "Swizzle": f"SWIZZLE_{swizzle}B" if swizzle else "SWIZZLE_NONE",
        "L2promotion": f"L2_PROMOTION_L2_{promotion_bytes}B",
        "FloatOOBfill": "FLOAT_OOB_FILL_NONE",
    }
    kinds = {getattr(api(), f"CUtensorMap{kind}"): name for kind, name in options.items()}
    return tuple([int(getattr(kind, f"CU_TENSOR_MAP_{name}")) for kind, name in kinds.items()])


@cache
def overlapping() -> Any:
    """The launch attribute that lets a kernel start while the one before it drains."""
    attribute, names = api().CUlaunchAttribute(), api().CUlaunchAttributeID
    attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@contextmanager
def _inside(context: int, gpu: int) -> Iterator[None]:
    """This thread may have another GPU's context. With none yet, it is on GPU 0 and needs that."""
    if gpu == 0 and not int(checked(*api().cuCtxGetCurrent())):
        checked(*api().cuCtxSetCurrent(context))
    checked(*api().cuCtxPushCurrent(context))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def load(binary: bytes, name: str, index: int, shared_bytes: int) -> tuple[int, int]:
    """The function, and the context of the GPU with that `index`."""
    cuda = api()
    context = int(checked(*cuda.cuDevicePrimaryCtxRetain(index)))
    with _inside(context, index):
        module = checked(*cuda.cuModuleLoadData(binary))
        function = checked(*cuda.cuModuleGetFunction(module, name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*cuda.cuFuncSetAttribute(function, limit, shared_bytes))
    return int(function), context


def launch(
    kernel: Loaded, grid: tuple[int, int], stream: int, packed: bytearray, maps: Sequence[Boxes]
) -> None:
    cuda, config = api(), api().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, cuda.CUstream(stream)
    config.attrs, config.numAttrs = [overlapping()], kernel.attribute_count
    first = ctypes.addressof(ctypes.c_char.from_buffer(packed))
    parameters = (ctypes.c_void_p * len(kernel.starts))(*[first + at for at in kernel.starts])
    with _inside(kernel.context, kernel.gpu):
        for boxes in maps:
            encoded = _encode(boxes, ctypes.c_uint64.from_buffer(packed, boxes.at).value)
            ctypes.memmove(first + boxes.at, encoded.getPtr(), TENSOR_MAP_BYTES)
        checked(*cuda.cuLaunchKernelEx(config, kernel.function, ctypes.addressof(parameters), 0))


def _encode(boxes: Boxes, address: int) -> Any:
    cuda = api()
    wide, narrow = list(map(cuda.cuuint64_t, boxes[1:4])), list(map(cuda.cuuint32_t, boxes[4:6]))
    matrix = cuda.CUtensorMapDataType(boxes.element), 2, address, wide[:2], wide[2:]
    options = (
        cuda.CUtensorMapInterleave(boxes.interleave),
        cuda.CUtensorMapSwizzle(boxes.swizzle),
        cuda.CUtensorMapL2promotion(boxes.promotion),
        cuda.CUtensorMapFloatOOBfill(boxes.fill),
    )
    return checked(
        *cuda.cuTensorMapEncodeTiled(*matrix, narrow, [cuda.cuuint32_t(1)] * 2, *options)
    )
