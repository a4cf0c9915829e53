"""Building a contender's layers and checking them, for the studies of linear formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from narrowlab.bench.error import offset_in, relative_error, rounding_of
from narrowlab.bench.executed import Forward, Products, eager
from narrowlab.bench.runner import Checked, Skipped, Wrong
from narrowlab.bench.timing import Copies
from narrowlab.convert.quantize import convert_layer
from narrowlab.formats.custom import Custom
from narrowlab.formats.libraries import Library, is_library_weight, why_unavailable
from narrowlab.formats.registry import AnyFormat
from narrowlab.formats.scaled import Scaled
from narrowlab.nn.dense import shape_of
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.storage import resident_bytes
from narrowlab.ops.dispatch import trace
from narrowlab.results.wording import describe

# Two roundings to bf16 and FP8's short accumulator stay under this; a dropped tile does not.
KERNEL_TOLERANCE = 2**-7
# Where a contender's own activation quantizer is hidden from us, it may add twice the error of
# its weights: activations get no search, and have heavier tails.
ACTIVATION_ALLOWANCE = 2.0


def gaussian_case(
    m: int, k: int, n: int, seed: int, outliers: float = 0.0
) -> tuple[Tensor, Tensor]:
    """A weight 0.02·N(0, 1) and tokens N(0, 1), in fp32, the same on every machine."""
    generator = torch.Generator().manual_seed(seed)
    weight = 0.02 * torch.randn(n, k, generator=generator)
    return weight, gaussian_tokens(m, k, generator, outliers)


def gaussian_tokens(m: int, k: int, generator: torch.Generator, outliers: float) -> Tensor:
    """With `outliers`, 1% of the channels are that many times larger."""
    x = torch.randn(m, k, generator=generator)
    if outliers:
        x[:, torch.randperm(k, generator=generator)[: max(1, round(k / 100))]] *= outliers
    return x


def product_flops(
    format: AnyFormat | None, forward_flops: float, is_training: bool
) -> dict[int, float]:
    """By operand width. The input gradient is a product of the same size."""
    bits, backward_bits = (
        (format.operand_bits, getattr(format, "gradient_bits", 16)) if format else (16, 16)
    )
    flops = {backward_bits: forward_flops * is_training}
    return flops | {bits: flops.get(bits, 0) + forward_flops}


def backward_twins(formats: list[AnyFormat]) -> list[str]:
    """The names of those that differ from another of `formats` in an int8 backward pass alone."""
    int8 = [one for one in formats if isinstance(one, Scaled) and one.int8_backward]
    pairs = product(int8, formats)
    return [a.name for a, b in pairs if replace(a, name=b.name, int8_backward=False) == b]


def fastest_cpu_float() -> str:
    """The fair baseline. Without instructions for it, a bf16 product is many times slower."""
    has, is_wide = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability() != "AVX2"
    return "bfloat16" if is_wide and (has.get("avx512_bf16") or has.get("bf16")) else "float32"


def frozen_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def converted(dense: nn.Module, format: AnyFormat | None) -> nn.Module:
    """A copy of `dense` with every linear layer in `format`."""
    model = deepcopy(dense)
    convert_all(model, format)
    return model


def copies_of(model: nn.Module, dense: nn.Module, format: AnyFormat | None) -> Copies[nn.Module]:
    """`model` is `dense` in `format`. quanto's tensors cannot be copied, only made again."""
    is_library = isinstance(format, Library)
    return Copies(
        partial(converted, dense, format) if is_library else partial(deepcopy, model), model
    )


def convert_all(model: nn.Module, format: AnyFormat | None) -> None:
    if format is None:
        return
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for layer in layers:
        reason = format.why_not(shape_of(layer))
        if isinstance(format, Library):
            reason = why_unavailable(format, layer.weight.device, layer.weight.dtype) or reason
        if reason:
            raise Skipped(reason)
    for layer in layers:
        convert_layer(layer, format)


@contextmanager
def library_limits(format: object, feature: str) -> Iterator[None]:
    """A library that refuses `feature` is skipped for it. Our own formats have no such excuse."""
    try:
        yield
    except (Wrong, Skipped, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        if not isinstance(format, Library):
            raise
        raise Skipped(f"{format.library} has no {feature} for it: {describe(error)}") from None


def decoded_weight(layer: nn.Module) -> Tensor:
    """In fp32, so that reading it adds no rounding."""
    if isinstance(layer, QuantLinear):
        return layer.decode(torch.float32)
    weight = layer.get_parameter("weight")
    return (weight.dequantize() if is_library_weight(weight) else weight).float()


def inference(forward: Forward, model: Any, *inputs: Any) -> Any:
    with torch.no_grad():
        return forward(model, *inputs)


def input_gradient(forward: Forward, model: nn.Module, x: Tensor, upstream: Tensor) -> Tensor:
    """A training step through frozen weights: the forward pass, and the gradient for `x`."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(forward(model, x), x, upstream)[0]


class LayerCheck:
    """One converted layer against its reference.

    Ours must match their PyTorch reference closely. Others must match the product with their own
    decoded weight, within what quantizing activations can explain.
    """

    def __init__(self, dense: nn.Linear, layer: nn.Module, format: AnyFormat | None) -> None:
        self.dense, self.layer, self.format = dense, layer, format
        self.weight_error = relative_error(decoded_weight(layer), dense.weight)
        if format is not None and self.weight_error == 0 and not isinstance(format, Custom):
            raise RuntimeError("the conversion changed nothing")
        if not self.weight_error < 1:
            raise Wrong(f"its weight decodes with an error of {self.weight_error:.3g}")

    @torch.no_grad()
    def inference(self, x: Tensor, has_outliers: bool = False) -> Checked:
        """A hidden quantizer's error on outliers is no fault; it is judged on Gaussian tokens."""
        judged = x
        if has_outliers and self._is_opaque:
            judged = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        checked, spare = self.describe(x), judged.clone()
        for _ in range(2):  # a repeated call may take a shorter way, and that one is timed
            y = self.layer(spare)
        if not torch.equal(spare, judged):
            raise Wrong("it overwrote its input")
        exact = self.dense(x)
        bias = offset_in(exact, [self.dense])
        checked.metrics |= {
            "kernel_error": within(y, *self.reference(judged), "output", bias),
            "rel_error": relative_error(y if judged is x else self.layer(x), exact, bias),
        }
        return checked

    def training(self, x: Tensor, upstream: Tensor) -> float:
        """The error of the input gradient against the dense layer's."""
        expected, tolerance = self.gradient_reference(x, upstream)
        within(
            gradient := input_gradient(eager, self.layer, x, upstream),
            expected,
            tolerance,
            "gradient",
        )
        return relative_error(gradient, upstream @ self.dense.weight)

    def describe(self, x: Tensor) -> Checked:
        """What runs, and what the weight costs in error and in bits."""
        return replace(self._identify(x), metrics=self.weight_metrics)

    @property
    def weight_metrics(self) -> dict[str, float]:
        weight_bytes = resident_bytes(self.layer) - getattr(self.dense.bias, "nbytes", 0)
        bits = 8 * weight_bytes / self.dense.weight.numel()
        return {"weight_error": self.weight_error, "bits_per_weight": bits}

    def gradient_reference(self, x: Tensor, upstream: Tensor) -> tuple[Tensor, float]:
        """With its tolerance. Skips a library that has no gradient."""
        with library_limits(self.format, "input gradient"):
            input_gradient(eager, self.layer, x, upstream)
        exact = upstream.float() @ decoded_weight(self.layer)
        if getattr(self.format, "gradient_bits", 16) < 16:
            with trace(reference_only=True):
                exact = input_gradient(eager, self.layer, x, upstream)
        return exact, self._loose if self._is_opaque else KERNEL_TOLERANCE

    @property
    def _is_opaque(self) -> bool:
        format = self.format
        return isinstance(format, Library | Custom) and format.operand_bits < 16

    @property
    def _loose(self) -> float:
        default = ACTIVATION_ALLOWANCE * self.weight_error + KERNEL_TOLERANCE
        return getattr(getattr(self.format, "definition", None), "tolerance", default)

    def reference(self, x: Tensor) -> tuple[Tensor, float]:
        """With its tolerance."""
        if isinstance(self.layer, QuantLinear) and not isinstance(self.format, Custom):
            with trace(reference_only=True):
                return self.layer(x), KERNEL_TOLERANCE
        bias = None if self.dense.bias is None else self.dense.bias.float()
        exact = functional.linear(x.float(), decoded_weight(self.layer), bias)
        return exact, self._loose if self._is_opaque else KERNEL_TOLERANCE

    def _identify(self, x: Tensor) -> Checked:
        if isinstance(self.format, Custom):
            self.layer(x.clone())
            own = self.format.has_linear
            return Checked("its own linear" if own else "decoded on each call", emulated=not own)
        if isinstance(self.layer, QuantLinear):
            with trace() as ran:
                self.layer(x)
            return Checked(str(ran), ran.emulated)
        with Products() as products:
            self.layer(x)
        ran_as = ", ".join(products.names)
        if not isinstance(self.format, Library):
            return Checked(ran_as)
        return Checked(f"{self.format.library}: {ran_as}", self._is_opaque and not products.narrow)


def within(
    actual: Tensor, expected: Tensor, tolerance: float, what: str, offset: Tensor | None = None
) -> float:
    error = relative_error(actual, expected, offset)
    if actual.is_floating_point():
        roundoff = min(tolerance, torch.finfo(actual.dtype).eps / 2)
        tolerance += rounding_of(offset, expected, roundoff)
    if not error <= tolerance:
        reason = f"its {what} is {error:.3g} from its reference, and {tolerance:.3g} is allowed"
        raise Wrong(reason, error)
    return error
