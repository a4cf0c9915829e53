"""Finding out what really ran, so that no row claims more than happened."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from narrowlab.ops import entry
from narrowlab.ops.dispatch import trace
from narrowlab.runtime.plan import Launch

Forward = Callable[[nn.Module, Tensor], Tensor]


class Products(TorchDispatchMode):
    """Records the matrix products that reach a kernel, below any library's tensor subclass."""

    supports_higher_order_operators = True  # or torchao would catch the refusal and fall back

    def __init__(self) -> None:
        super().__init__()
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
        return func(*args, **(kwargs or {}))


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


def eager(module: nn.Module, x: Tensor) -> Tensor:
    return module(x)


def _witnessed(module: nn.Module, x: Tensor) -> tuple[Tensor, bool]:
    return module(x), torch.compiler.is_compiling()


def compiled(mode: str | None = None) -> Forward:
    """A forward that runs as one compiled graph, or raises.

    Each has its own code object, so contenders share neither guards nor the limit on recompiles.
    """
    own = types.FunctionType(_witnessed.__code__.replace(), globals())
    graph = torch.compile(own, fullgraph=True, dynamic=False, mode=mode)

    def forward(module: nn.Module, x: Tensor) -> Tensor:
        y, was_compiled = graph(module, x)
        if not was_compiled:
            raise RuntimeError("torch.compile is switched off in this process")
        return y

    return forward
