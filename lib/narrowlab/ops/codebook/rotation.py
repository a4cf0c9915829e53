"""Planning `csrc/codebook_rotate.cu`, which is compiled for each width."""

from functools import cache

import torch
from torch import Tensor

from narrowlab.numerics import lloyd_max, sylvester
from narrowlab.numerics.sizes import ceil_div
from narrowlab.ops.arguments import FLOATS
from narrowlab.ops.codebook.reference import ACTIVATION_BITS
from narrowlab.ops.dispatch import require
from narrowlab.ops.matrix import Matrix
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.kernel import Kernel, cuda_kernel
from narrowlab.runtime.target import Target

FIELDS = "PPPPPiff" + 15 * "I" + 16 * "b"
MOST_THREADS, REGISTERS, REGISTERS_A_THREAD = 1024, 2**16, 80
RESERVED_BYTES = 1024  # of shared memory, for each block


def rotate(
    plan: PlanBuilder, out: Tensor | Matrix, x: Tensor, permutation: Tensor, signs: Tensor
) -> None:
    """Into a `Matrix`, it quantizes too."""
    (m, k), outputs = x.shape, (out.codes, out.scales) if isinstance(out, Matrix) else (out, None)
    require(x.dtype in FLOATS, f"does not take {x.dtype}")
    require(k % 16 == 0, "needs K divisible by 16")
    kernel, blocks, constants = _kernel(plan.target, k, x.dtype, isinstance(out, Matrix))
    plan.launch(kernel, (min(m, blocks), 1), x, permutation, signs, *outputs, m, *constants)


@cache
def _kernel(
    target: Target, k: int, dtype: torch.dtype, quantizes: bool
) -> tuple[Kernel, int, tuple[float, ...]]:
    """With it, the most blocks that are resident at once, and its constants. Tuned on an H100."""
    block, room = sylvester.block_size(k), target.shared_bytes
    held = min(block, 32)
    threads, padded = 32 * ceil_div(k // held, 32), 36 * ceil_div(k, 32) + k // held
    require(threads <= MOST_THREADS, f"cannot fit a token of {k} values in one thread block")
    needed = k * dtype.itemsize + 4 * padded
    if is_lean := needed > room:
        needed = 2 * padded
    by_registers = REGISTERS // (threads * REGISTERS_A_THREAD)
    resident = max(1, min(room // (needed + RESERVED_BYTES), by_registers, 16))
    # A block that has its multiprocessor to itself would else wait for each token.
    buffers = 2 if resident == 1 and not is_lean and needed + k * dtype.itemsize <= room else 1
    needed += (buffers - 1) * k * dtype.itemsize
    types = {"INPUT": str(dtype).removeprefix("torch."), "BF16": dtype != torch.float16}
    sizes = {"K": k, "BLOCK": block, "HELD": held, "BUFFERS": buffers, "RESIDENT": resident}
    defines = types | sizes | {"QUANTIZE": quantizes, "LEAN": is_lean}
    kernel = cuda_kernel(target, "codebook_rotate", FIELDS, threads, defines, needed)
    gain, book = block**-0.5, lloyd_max.codebook(ACTIVATION_BITS, k)
    span = 2.2 * book.boundaries[-1]  # of the line, which gives each boundary a cell of its own
    positions = [int((boundary / span + 0.5) * 31 * 2**16) for boundary in book.boundaries]
    constants = gain / span if quantizes else gain, book.step, *positions, *book.levels
    return kernel, resident * target.multiprocessors, constants
