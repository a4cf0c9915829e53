"""Where jobs run: a worker process that can be lost, or the caller's own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import transport
from narrowlab.bench.runner.interleaved import Poisoned
from narrowlab.bench.runner.jobs import Job, Send
from narrowlab.cells import NO_BARS

DONE = "done"  # ends a job; any other text is why the worker gave up
START_TIMEOUT_S = 300
START = "import narrowlab.bench.runner.worker as w; w.main()"  # `__main__` is left to the cells


class Lost(Exception):
    """The worker died, hung or gave up. The next job gets a new one."""


class InProcess:
    """For debuggers and profilers. Nothing guards against a crash or a hang."""

    def run(self, job: Job, receive: Send, timeout_s: float) -> None:
        try:
            job(receive)
        except Poisoned as error:
            raise RuntimeError(
                f"a contender left the GPU unusable in this process ({error}); "
                "restart it, and run with isolate=True to go on past such contenders"
            ) from None

    def close(self) -> None:
        pass


class Worker:
    def __init__(self, log: Path, variables: dict[str, str] | None = None) -> None:
        self.log, self.variables = log, variables or {}
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job, receive: Send, timeout_s: float) -> None:
        """Pass on each message of `job`. At most `timeout_s` may go by between two."""
        try:
            if self.process is None:
                self._start()
            self.connection.send_bytes(transport.dumps(job))
            while not isinstance(message := self._next(timeout_s), str):
                receive(message)
            if message != DONE:
                raise Lost(message)
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        """Any thread may call this. A job that is running is then `Lost`."""
        if process := self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # compilers that it started go too

    def close(self) -> None:
        if process := self.process:
            self.kill()
            self.process = None
            process.communicate()
            self.connection.close()

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        # Its own session keeps Ctrl-C from it; a plain subprocess needs no importable __main__.
        with theirs, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", START, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | NO_BARS
                | self.variables
                | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._next(START_TIMEOUT_S)

    def _next(self, timeout_s: float) -> Any:
        if not self.connection.poll(timeout_s):
            raise Lost(f"it hung: no answer within the timeout of {timeout_s:g} s")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            assert self.process
            code = self.process.wait()
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            hint = ", perhaps out of memory" if code == -signal.SIGKILL else ""
            raise Lost(f"it crashed with {cause}{hint}") from None


def check_travels(named: dict[str, Any]) -> None:
    for name, value in named.items():
        try:
            transport.dumps(value)
        except Exception as error:
            raise ParameterError(
                f"{name} cannot be sent to the worker ({error}); "
                "remove what cannot be pickled, or set isolate=False"
            ) from None
