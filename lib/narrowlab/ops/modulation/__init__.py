"""Six-way modulation: each chunk of the parameters plus its row of a table, as its own tensor."""

from torch import Tensor

from narrowlab.ops.dispatch import Impl, Op
from narrowlab.ops.modulation import reference
from narrowlab.runtime.launch import why_no_kernels

__all__ = ["add_table"]


def _why_not_cuda(parameters: Tensor, table: Tensor, out: Tensor) -> str | None:
    return "needs a 16-bit output" if out.element_size() != 2 else why_no_kernels(out.device)


add_table = Op(
    "modulation", reference.add_table, Impl("cuda", f"{__name__}.cuda:add_table", _why_not_cuda)
)
