"""The bytes that tensors really occupy."""

import sys
from collections.abc import Iterable, Iterator

from torch import Tensor, nn


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors inside one of torchao's or quanto's, which reports its unquantized size."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from leaves(getattr(tensor, name))
    else:
        yield tensor


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, also on the meta device, where all addresses are 0."""
    return next(leaves(tensor)).untyped_storage()._cdata


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """Shared memory counts once."""
    plain = [leaf for tensor in tensors for leaf in leaves(tensor)]
    return sum({storage_id(leaf): leaf.untyped_storage().nbytes() for leaf in plain}.values())


def resident_bytes(module: nn.Module) -> int:
    return stored_bytes([*module.parameters(), *module.buffers()])
