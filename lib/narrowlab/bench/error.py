"""How far a result is from another."""

import torch
from torch import Tensor

CHUNK = 1 << 22


@torch.no_grad()
def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖/‖expected‖, Frobenius. NaN or infinite if `actual` holds such values."""
    pairs = zip(actual.flatten().split(CHUNK), expected.flatten().split(CHUNK), strict=True)
    # `sum` adds pairwise; a CPU's `norm` does not, and loses digits over millions of values.
    squares = [
        torch.stack([(a.float() - e.float()).square().sum(), e.float().square().sum()])
        for a, e in pairs
    ]
    difference, size = torch.stack(squares).sum(0).tolist()
    return float((difference / size) ** 0.5 if size else difference**0.5)
