"""Finding out what really ran, so that no row claims more than happened."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from narrowlab.ops import entry
from narrowlab.ops.dispatch import trace
from narrowlab.runtime.plan import Launch

Forward = Callable[..., Any]  # applies its first argument to the others, eagerly or compiled
EMPTY = ("aten.empty", "aten.empty_like", "aten.empty_strided", "aten.new_empty")


class Products(TorchDispatchMode):
    """Records the matrix products that reach a kernel, below any library's tensor subclass.

    With `poison`, empty tensors hold NaN, and so never the answer that another contender freed.
    """

    supports_higher_order_operators = True  # or torchao would catch the refusal and fall back

    def __init__(self, poison: bool = False) -> None:
        super().__init__()
        self.poison = poison
        self.names: list[str] = []
        self.narrow = False  # whether both operands of one were narrower than 16 bits

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and its own calls come back here
        # `out_dtype` wraps the operator that is its first argument.
        name = str(getattr(args[0] if str(func) == "out_dtype" else func, "overloadpacket", func))
        if "mm" in name and name not in self.names:
            self.names.append(name)
            operands = [argument for argument in args if isinstance(argument, Tensor)][:2]
            self.narrow |= all(operand.element_size() == 1 for operand in operands)
        result = func(*args, **(kwargs or {}))
        if self.poison and name in EMPTY and result.is_floating_point() and result.itemsize > 1:
            result.fill_(torch.nan)
        return result


def launches_of(call: Callable[[], object]) -> list[partial[None]]:
    """Runs `call`. Each CUDA kernel of ours that it launched can then be launched again, bare."""
    with trace(keep_runs=True) as ran:
        call()
    return [
        partial(entry.launcher.run, plan._replace(steps=(step,), result=len), slots)
        for plan, slots in ran.runs or ()
        for step in plan.steps
        if type(step) is Launch
    ]


def eager(module: Any, *inputs: Any) -> Any:
    return module(*inputs)


def _witnessed(module: Any, *inputs: Any) -> tuple[Any, bool]:
    return module(*inputs), torch.compiler.is_compiling()


def compiled(mode: str | None = None) -> Forward:
    """A forward that runs as one compiled graph, or raises.

    Each has its own code object, so contenders share neither guards nor the limit on recompiles.
    """
    own = types.FunctionType(_witnessed.__code__.replace(), globals())
    graph = torch.compile(own, fullgraph=True, dynamic=False, mode=mode)

    def forward(module: Any, *inputs: Any) -> Any:
        y, was_compiled = graph(module, *inputs)
        if not was_compiled:
            raise RuntimeError("torch.compile is switched off in this process")
        return y

    return forward
