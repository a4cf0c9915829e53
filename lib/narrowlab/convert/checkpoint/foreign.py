"""Reading another program's file, which does not describe the model, so the skeleton does."""

import torch
from torch import Tensor, nn

from narrowlab.convert.checkpoint.contents import Contents, join, plain_tensors
from narrowlab.formats.base import Shape, Tensors


class Entries:
    """One layer's tensors, each checked as it is taken out of the file's."""

    def __init__(self, tensors: Tensors, path: str) -> None:
        self.tensors, self.path = tensors, path

    def __contains__(self, key: str) -> bool:
        return join(self.path, key) in self.tensors

    def take(self, key: str) -> Tensor:
        if key not in self:
            raise ValueError(f"it lacks the tensor {join(self.path, key)}")
        return self.tensors.pop(join(self.path, key))

    def codes(self, key: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        tensor = self.take(key)
        if tensor.dtype not in (dtype, torch.uint8) or tensor.shape != shape:
            raise ValueError(
                f"it is damaged or for another model: {join(self.path, key)} should be {dtype} "
                f"of shape {shape}, not {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        return tensor.view(torch.uint8)

    def floats(self, key: str, count: int) -> Tensor:
        """`count` fp32 values; a scalar is repeated."""
        tensor = self.take(key).float().flatten()
        if len(tensor) not in (1, count):
            raise ValueError(f"{join(self.path, key)} has {len(tensor)} values instead of {count}")
        return tensor.expand(count).contiguous()


def wanted_tensors(skeleton: nn.Module) -> Tensors:
    return {
        join(path, key): tensor
        for path, module in skeleton.named_modules()
        for key, tensor in plain_tensors(module).items()
    }


def take_plain(contents: Contents, tensors: Tensors, wanted: Tensors) -> None:
    """The unquantized `tensors` take the skeleton's dtypes and ties."""
    contents.plain = {
        name: tensor.to(wanted[name].dtype) if name in wanted else tensor
        for name, tensor in tensors.items()
    }
    _tie(contents, wanted)


def _tie(contents: Contents, wanted: Tensors) -> None:
    """Weights that the skeleton ties stay tied, whether the file has one copy or equal ones."""
    holder: dict[int, str] = {}
    for name in sorted(wanted, key=lambda name: name not in contents.plain):
        first = holder.setdefault(id(wanted[name]), name)
        if first != name and first in contents.plain:
            own = contents.plain.get(name, contents.plain[first])
            if torch.equal(own, contents.plain[first]):
                contents.aliases[name] = first
