"""What quantized linear layers share, whether the format is ours or a library's."""

import sys
import warnings
from importlib import import_module
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.formats.base import Format, Shape, Tensors
from narrowlab.nn import joinable, slices
from narrowlab.nn.forwards import swap_class
from narrowlab.nn.storage import is_sharded
from narrowlab.nn.weight import DecodedWeight
from narrowlab.runtime.device import without_autocast


def is_finite(weight: Tensor) -> bool:
    return all(bool(bound.isfinite()) for bound in torch.aminmax(weight.detach()))


def encode(format: Format, weight: Tensor, joined: bool = False, sliced: bool = False) -> Tensors:
    """Pad and quantize, whatever mode the caller is in, into tensors that any mode can use.

    `joined` says that a server would join this weight with others. `sliced` saves memory.
    """
    n, k = weight.shape
    with torch.inference_mode(False), torch.no_grad(), without_autocast(weight.device):
        zeros = format.padded((n, k))[1] - k
        weight = functional.pad(weight, (0, zeros)) if zeros else weight.detach()
        if joinable.has_tensor_scale(format) and (joined or sliced):
            return joinable.quantize(weight, joined, 2 * slices.count(weight) if sliced else 4)
        return slices.quantize(format, weight) if sliced else format.quantize(weight)


def expect_weight(weight: Any, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(weight, Tensor) or weight.shape != shape:
        found = tuple(weight.shape) if isinstance(weight, Tensor) else weight
        raise ValueError(f"the new weight must be a tensor of shape {shape}, not {found}")
    return weight


class Rounding(NamedTuple):
    """What became of an update to a weight. Each field is a sum, so those of layers add up."""

    wanted: float = 0.0  # the update's squared norm
    along: float = 0.0  # its inner product with the change that came of it
    missed: float = 0.0  # the squared distance between the two

    @property
    def kept(self) -> float:
        return self.along / self.wanted if self.wanted else 1.0

    @property
    def error(self) -> float:
        return (self.missed / self.wanted) ** 0.5 if self.wanted else 0.0


class Quantized(nn.Linear):
    """A frozen `nn.Linear` whose weight is stored in a `Format`."""

    format: Format
    float_dtype: torch.dtype  # of the decoded weight
    dense_class: type[nn.Module] = nn.Linear  # what it was

    @staticmethod
    def _class_for(
        layer: nn.Module, format: Format, tensors: Tensors, shape: Shape
    ) -> type[nn.Module]:
        raise NotImplementedError

    @classmethod
    def adopt(
        cls, layer: nn.Module, format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype
    ) -> Self:
        """Turn `layer` itself into a quantized one, so that its hooks and all its owners follow."""
        if isinstance(layer, Quantized):
            layer.drop_tensors()
        else:
            vars(layer)["dense_class"] = type(layer)
            del layer._parameters["weight"]
            layer.requires_grad_(False)
        swap_class(layer, cls._class_for(layer, format, tensors, shape))
        self = cast(Self, layer)
        self.out_features, self.in_features = shape
        self.format = format
        vars(self)["float_dtype"] = dtype
        self._hold(tensors)
        plug_in()
        return self

    @property
    def tensors(self) -> Tensors:
        raise NotImplementedError

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        """A fresh copy of the (N, K) weight."""
        raise NotImplementedError

    def drop_tensors(self) -> None:
        raise NotImplementedError

    def _hold(self, tensors: Tensors) -> None:
        raise NotImplementedError

    @property
    def offloader(self) -> Any:
        """The hook with which accelerate fetches this layer's tensors for each call, if any."""
        hook = vars(self).get("_hf_hook")
        hooks = getattr(hook, "hooks", [hook])
        return next((one for one in hooks if hasattr(one, "weights_map") and one.offload), None)

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        hook, held = self.offloader, next(iter(self.tensors.values())).device
        return held if hook is None else torch.device(hook.execution_device or held)

    def why_absent(self) -> str | None:
        """Why the stored tensors cannot be changed where they are, if they cannot."""
        tensor = next(iter(self.tensors.values()))
        return "sharded" if is_sharded(tensor) else "offloaded or empty" if tensor.is_meta else None

    def replace(self, tensors: Tensors) -> None:
        """Hold other tensors in the same format."""
        moved = {key: tensor.to(self.device) for key, tensor in tensors.items()}
        shape = self.out_features, self.in_features
        self.adopt(self, self.format, moved, shape, self.float_dtype)

    @torch.no_grad()
    def rewrite(self, weight: Tensor) -> Rounding:
        """Quantize another (N, K) weight into this layer. The one that it has changes nothing."""
        expect_weight(weight, (self.out_features, self.in_features))
        if reason := self.why_absent():
            raise RuntimeError(f"this layer is {reason}, so a new weight would be lost")
        weight = (weight.read() if isinstance(weight, DecodedWeight) else weight).to(self.device)
        if not is_finite(weight):
            raise ValueError("the new weight holds NaN or infinity; the layer is unchanged")
        old = self.decode(torch.float32)
        if not (update := weight.float() - old.to(weight.dtype)).any():
            return Rounding()
        self.replace(self.encode(weight))
        change = self.decode(torch.float32).sub_(old)
        sums = update.square().sum(), (change * update).sum(), change.sub_(update).square_().sum()
        return Rounding(*map(float, sums))

    def write(self, weight: Tensor) -> None:
        """`rewrite`, for a caller who does not look at what it kept."""
        if (kept := self.rewrite(weight).kept) < 0.5:
            warnings.warn(
                f"{self.format.name} kept {max(kept, 0):.0%} of this change to the weight, and "
                "rounded the rest away; nl.dequantize(model) first keeps it all",
                stacklevel=4,
            )

    def encode(self, weight: Tensor) -> Tensors:
        return encode(self.format, weight, joinable.is_joinable(self.format, self.tensors))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        plug_in()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}"


def plug_in() -> None:
    """These stand on this layer of the package, and so are found by name."""
    import_module("narrowlab.integrations.peft")
    if "torch.distributed.fsdp" in sys.modules and torch.__version__ < "2.14":
        import_module("narrowlab.integrations.fsdp")
