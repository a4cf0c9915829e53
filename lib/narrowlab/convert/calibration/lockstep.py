"""Forward passes that stop at each block, so that all of them can cross it together.

The model's own code leads from one block to the next, whatever its skip connections, and only the
states between blocks are held. A pass is a thread, used as a coroutine: only one ever runs.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

from narrowlab.convert.calibration.batches import Call, copied
from narrowlab.convert.calibration.patching import intercepted

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def blocks_of(module: nn.Module, is_listed: bool = False) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, and the largest parts that have no list."""
    is_whole = is_listed or not any(isinstance(one, CONTAINERS) for one in module.modules())
    if isinstance(module, CONTAINERS) or not is_whole:
        for child in module.children():
            yield from blocks_of(child, isinstance(module, CONTAINERS))
    elif any(one.ndim > 1 for one in module.parameters() if not nn.parameter.is_lazy(one)):
        yield module


class Modes:
    """What torch keeps for each thread: autocast, and the CUDA stream."""

    def __init__(self) -> None:
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
        self.casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype in self.casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if self.stream is not None:
                stack.enter_context(torch.cuda.stream(self.stream))
            yield


@contextmanager
def blamed_on(batch: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while running calibration batch {batch}; nothing was converted")
        raise


class Stop(NamedTuple):
    block: nn.Module
    call: Call
    modes: Modes
    batch: int


class Abandoned(BaseException):
    """Unwinds a pass whose end is not needed."""


class Pass(threading.Thread):
    def __init__(self, model: nn.Module, call: Call, index: int) -> None:
        super().__init__(daemon=True)
        self.model, self.call, self.index, self.modes = model, call, index, Modes()
        self.stop: Stop | None = None  # where it waits, unless it has ended
        self._inbox, self._outbox = SimpleQueue[Any](), SimpleQueue[Any]()

    def run(self) -> None:
        try:
            torch.get_num_threads()  # which sets them up, and would else undo the next line
            torch.set_num_threads(1)  # or each pass would keep a thread for every core
            with torch.no_grad(), self.modes.applied(), blamed_on(self.index):
                args, kwargs = copied(self.call, next(self.model.parameters()).device)
                self.model(*args, **kwargs)
            self._outbox.put(None)
        except BaseException as error:
            self._outbox.put(error)

    def pause(self, block: nn.Module, call: Call) -> Any:
        self._outbox.put(Stop(block, call, Modes(), self.index))
        if (output := self._inbox.get()) is Abandoned:
            raise Abandoned
        return output

    def resume(self, output: Any) -> None:
        """Go on as if the block had returned `output`, as far as the next one."""
        self.stop = None
        self._inbox.put(output)
        self.wait()

    def wait(self) -> None:
        if isinstance(reply := self._outbox.get(), BaseException):
            raise reply
        self.stop = reply

    def abandon(self) -> None:
        self._inbox.put(Abandoned)
        with suppress(RuntimeError):  # it never started
            self.join()


@contextmanager
def in_lockstep(
    model: nn.Module, calls: list[Call], blocks: Collection[nn.Module]
) -> Iterator[list[tuple[Pass, Pass]]]:
    """Two passes for each call, which wait at their first blocks."""
    pairs = [(Pass(model, call, at), Pass(model, call, at)) for at, call in enumerate(calls)]
    with intercepted(blocks, _pause), ExitStack() as stack:
        threads = torch.get_num_threads()
        try:
            for one in (one for pair in pairs for one in pair):
                stack.callback(one.abandon)
                one.start()
                one.wait()
        finally:
            torch.set_num_threads(threads)
        yield pairs


def _pause(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(thread := threading.current_thread(), Pass):
        return thread.pause(block, Call(args, kwargs))
    return forward(*args, **kwargs)
