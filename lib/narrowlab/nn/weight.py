"""What a quantized layer shows as `.weight`: decoded when used, and never a silent copy."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

FROZEN = "a quantized weight is frozen; train a LoRA adapter on it, or clone() it first"


def _refuse(value: Tensor) -> None:
    raise RuntimeError(
        "a quantized weight cannot be written through a slice or view; "
        "clone() it, change the clone, and assign that to layer.weight"
    )


class DecodedWeight(Tensor):
    """Holds no data. Reading its shape, dtype or device costs nothing.

    An operation on it calls `read`. One that changes it in place hands the result to `write`.
    Its views refuse to be changed.
    """

    read: Callable[[], Tensor]
    write: Callable[[Tensor], None]
    _is_hf_initialized = True  # or `from_pretrained` would fill it with random values

    def __new__(
        cls,
        like: Tensor,
        device: torch.device,
        read: Callable[[], Tensor],
        write: Callable[[Tensor], None] = _refuse,
    ) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.read, self.write = read, write
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Having this at all keeps nn.Transformer off the fused path that skips `forward`.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            return args[0]._view(func, args[1:], kwargs)
        values = {
            id(leaf): leaf.read() for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls
        }
        plain_args, plain_kwargs = tree_map_only(cls, lambda leaf: values[id(leaf)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for index, formal in enumerate(func._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                actual = args[index] if index < len(args) else kwargs.get(formal.name)
                for leaf in tree_leaves(actual):
                    if type(leaf) is cls:
                        leaf.write(values[id(leaf)])
        return result

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Autograd ties a view to its base, and both must be inference tensors or neither.
        with torch.inference_mode(self.is_inference()):
            if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return DecodedWeight(self, self.device, self.read, self.write)
            views = func(self.read(), *args, **kwargs)
            return tree_map_only(
                Tensor, lambda view: DecodedWeight(view, view.device, lambda: view), views
            )

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `weight.data += x` has written already
            self.write(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            raise RuntimeError(FROZEN)
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.read())
