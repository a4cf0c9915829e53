"""Being told to stop, as by Slurm or a closed terminal, is taken as Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal that the program already handles or ignores, as under nohup, is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [kind for kind in kinds if signal.getsignal(kind) == signal.SIG_DFL]
    for kind in taken:
        signal.signal(kind, signal.default_int_handler)
    try:
        yield
    finally:
        for kind in taken:
            signal.signal(kind, signal.SIG_DFL)
