"""How far a result is from another, measured where a bias or a residual cannot hide it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from narrowlab.nn.dense import is_linear

CHUNK = 1 << 22


def relative_error(actual: Tensor, expected: Tensor, offset: Tensor | None = None) -> float:
    """‖actual − expected‖/‖expected − offset‖. NaN or infinite if `actual` holds such values.

    `offset` is the part of `expected` that is only added to it, and so is never in error.
    """
    difference, size = _squares(actual, expected), _squares(expected, offset)
    return float((difference / size) ** 0.5 if size else difference**0.5)


def kl_nats(logits: Tensor, expected: Tensor) -> float:
    """The mean KL divergence of the distributions along the last axis from the `expected` ones."""
    ours, theirs = logits.log_softmax(-1), expected.log_softmax(-1)
    terms = torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours))
    return max(float(terms.sum(-1).mean()), 0.0)


def rounding_of(offset: Tensor | None, expected: Tensor, roundoff: float) -> float:
    """The relative error that a right kernel can leave, as it rounds a sum that holds `offset`."""
    if offset is None or not (size := _squares(expected, offset)):
        return 0.0
    return roundoff * float(_squares(offset.expand_as(expected)) / size) ** 0.5


@torch.no_grad()
def offset_in(expected: Tensor, parts: Iterable[object]) -> Tensor | None:
    """The biases and residuals that `expected` holds, among the modules and tensors that made it.

    One counts only if taking it out leaves less, so this can never make an error look smaller.
    """
    if not expected.is_floating_point() or not expected.ndim or not expected.numel():
        return None
    if not (addends := _addends(expected, list(parts))):
        return None
    offset = expected.new_zeros((), dtype=torch.float32)
    left, taken = _squares(expected), set[int]()
    for at in 2 * [*range(len(addends))]:  # twice, since beside a large one a small one is chance
        trial = offset + addends[at].to(offset) * (-1 if at in taken else 1)
        if 0 < (smaller := _squares(expected, trial)) < left:
            offset, left, taken = trial, smaller, taken ^ {at}
    return offset if taken else None


def _addends(expected: Tensor, parts: list[object]) -> list[Tensor]:
    """Only a product's. An elementwise op's output resembles its input, which is no residual."""
    tensors = [one for one in parts if isinstance(one, Tensor) and one.is_floating_point()]
    modules = [one for part in parts if isinstance(part, nn.Module) for one in part.modules()]
    has_layers = any(is_linear(one) or isinstance(one, nn.Conv2d) for one in modules)
    found = [one for one in tensors if has_layers and one.shape == expected.shape]
    if sum(isinstance(one, Tensor) and one.ndim > 1 for one in parts) > 1 and expected.ndim > 1:
        found += [one for one in tensors if one.shape == expected.shape[-1:]]
    for module in reversed(modules):
        axis = -3 if isinstance(module, nn.Conv2d) else -1
        bias = getattr(module, "bias", None)
        fits = expected.ndim >= -axis and getattr(bias, "shape", ()) == (expected.shape[axis],)
        if fits and isinstance(bias, Tensor) and not bias.is_meta:
            found.append(bias.view(-1, *[1] * (-1 - axis)))
    return found


@torch.no_grad()
def _squares(values: Tensor, less: Tensor | None = None) -> float:
    """`sum` adds pairwise; a CPU's `norm` does not, and loses digits over millions of values."""
    chunks = (one.float() for one in values.flatten().split(CHUNK))
    if less is not None:
        fitted = less if less.numel() == values.numel() else less.expand_as(values)
        pairs = zip(chunks, fitted.flatten().split(CHUNK), strict=True)
        chunks = (a - b.to(a.device).float() for a, b in pairs)
    return float(torch.stack([one.square().sum() for one in chunks]).sum())
