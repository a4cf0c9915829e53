"""The worker process, seen from inside."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from importlib import import_module
from multiprocessing.connection import Connection

from narrowlab.bench.runner import transport
from narrowlab.bench.runner.hosts import DONE
from narrowlab.bench.runner.interleaved import Poisoned
from narrowlab.results.wording import describe


def serve(connection: Connection) -> None:
    connection.send(DONE)  # ready: the time to import torch is nobody's timeout
    while True:
        payload = connection.recv_bytes()
        try:
            pickle.loads(payload)(connection.send)
        except Exception as error:
            if not isinstance(error, Poisoned):
                traceback.print_exc()
            connection.send(describe(error))
            return
        connection.send(DONE)


def _follow_parent() -> None:
    """Standard input closes when the parent dies, however it dies."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    transport.cell_globals = vars(sys.modules["__main__"])
    faulthandler.enable()
    # Slurm sends it to every process. The parent ends the run, and no contender is to blame.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_follow_parent, daemon=True).start()
    import_module("torch._dynamo")  # which every job would
    gc.freeze()  # or each collection, between cases, would walk through all of torch
    serve(Connection(int(sys.argv[1])))
