"""The specification of `add_table`."""

from torch import Tensor


def add_table(parameters: Tensor, table: Tensor, out: Tensor) -> Tensor:
    """out[i] = parameters[..., i, :] + table[i], added in fp32 and rounded once."""
    return out.copy_((parameters.float() + table.float()).movedim(-2, 0))
