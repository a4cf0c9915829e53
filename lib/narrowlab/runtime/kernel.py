"""A compiled kernel, from `csrc/` or from Triton, and the layout of its arguments."""

import struct
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from narrowlab.runtime import driver, nvrtc
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target


class TensorMap(NamedTuple):
    """An argument through which Hopper's copy engine moves boxes of a contiguous matrix."""

    matrix: Tensor
    box_rows: int
    box_columns: int = 128
    itemsize: int = 1  # the bytes of a column
    swizzle: int = 128  # in bytes; this one is as the tensor cores read
    promotion_bytes: int = 256  # how much L2 fetches at once

    def boxes(self, at: int) -> driver.Boxes:
        matrix, box_rows, box_columns, itemsize, swizzle, promotion_bytes = self
        rows, columns = matrix.shape
        row_bytes = columns * matrix.itemsize
        options = driver.map_options(itemsize, swizzle, promotion_bytes)
        return driver.Boxes(
            at, row_bytes // itemsize, rows, row_bytes, box_columns, box_rows, *options
        )


def box_rows(tile_rows: int, rows: int, blocks: int) -> int:
    """What each of one or two `blocks` fetches of a tile. Halves are whole swizzles."""
    return min(rows if blocks == 1 else (rows + 15) // 16 * 8, tile_rows // blocks)


class Struct:
    """Fields laid out as C does. Each is a letter of the `struct` module, or T for a tensor map."""

    def __init__(self, fields: str) -> None:
        self.starts, self.sizes, layout, end = list[int](), list[int](), "", 0
        for letter in fields:
            size = driver.TENSOR_MAP_BYTES if letter == "T" else struct.calcsize(letter)
            gap = -end % min(size, 64)
            layout += f"{gap}x" + (f"P{size - 8}x" if letter == "T" else letter)
            self.starts.append(end + gap)
            self.sizes.append(size)
            end += gap + size
        self.pointers = [pair for pair in enumerate(self.starts) if fields[pair[0]] in "PT"]
        self.size = end + -end % min(max(self.sizes), 64)
        self.pack = struct.Struct(f"{layout}{self.size - end}x").pack


@dataclass(eq=False)
class Kernel:
    name: str
    binary: bytes = field(repr=False)
    target: Target
    arguments: Struct
    starts: tuple[int, ...]  # of each of its parameters, in `arguments`
    threads: int
    shared_bytes: int  # the dynamic ones
    overlaps: bool = False  # it may start before the previous kernel ends, and waits for it itself

    def __post_init__(self) -> None:
        if self.shared_bytes > (room := self.target.shared_bytes):
            raise Unavailable(f"needs {self.shared_bytes} bytes of shared memory, and has {room}")

    @cached_property
    def loaded(self) -> driver.Loaded:
        found = driver.load(
            self.binary, self.name, gpu := self.target.device.index, self.shared_bytes
        )
        attributes = driver.overlapping().getPtr(), int(self.overlaps)
        return driver.Loaded(*found, gpu, self.threads, self.shared_bytes, *attributes, self.starts)


def cuda_kernel(
    target: Target,
    name: str,
    fields: str,
    threads: int,
    defines: nvrtc.Defines,
    shared_bytes: int = 0,
    overlaps: bool = True,
) -> Kernel:
    """The function `name` of `csrc/{name}.cu`, which takes one struct of these `fields`."""
    key = target, name, fields, threads, shared_bytes, *defines.items()
    if not (kernel := _kernels.get(key)):
        arguments, overlaps = Struct(fields), overlaps and target.instructions >= HOPPER
        binary = nvrtc.binary(name, defines, target, arguments.size)
        kernel = Kernel(name, binary, target, arguments, (0,), threads, shared_bytes, overlaps)
    return _kernels.setdefault(key, kernel)


_kernels: dict[tuple[object, ...], Kernel] = {}


@cache
def type_name(dtype: torch.dtype | None) -> str:
    """As `Type` in types.cuh has it. FP8 travels as uint8."""
    dtype = torch.float8_e4m3fn if dtype == torch.uint8 else dtype
    return "ABSENT" if dtype is None else str(dtype).removeprefix("torch.").upper()
