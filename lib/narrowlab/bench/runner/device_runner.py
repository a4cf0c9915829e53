"""One device, and the process that measures on it, one case at a time."""

from collections.abc import Callable, Collection
from typing import Any

from narrowlab.bench.parameters import Parameters
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.hosts import START_TIMEOUT_S, InProcess, Lost, Worker
from narrowlab.bench.runner.interleaved import Files, Running
from narrowlab.bench.runner.jobs import Measure, Survey
from narrowlab.results.schema import Row

Message = Running | Files | Row


class Breakdown(RuntimeError):
    """The worker stopped, and no contender is to blame."""


class DeviceRunner:
    def __init__(self, host: Worker | InProcess, name: str | None = None) -> None:
        self.host, self.name = host, name
        self.facts: dict[str, Any] = {}
        self.pending: dict[str, Row] = {}  # the current case's rows that have not arrived
        self.running: list[str] = []

    def survey(self, parameters: Parameters) -> dict[str, Any]:
        """The environment and the device's ceilings, which are measured once."""
        if not self.facts:
            survey = Survey(parameters.torch_device, parameters.torch_dtype)
            try:
                self.host.run(survey, self.facts.update, START_TIMEOUT_S)
            except Lost as error:
                raise _breakdown(error) from None
        return self.facts

    def measure(
        self, case: CaseSpec, settled: Collection[str], send: Callable[[Message], None]
    ) -> None:
        """After a loss the survivors start again, so that they still take turns in one process."""
        facts, rows = self.survey(case.parameters), case.blank_rows()
        self.pending = {key: row for key, row in rows.items() if key not in settled}

        def relay(message: Message) -> None:
            if isinstance(message, Running):
                self.running = message.keys
            elif isinstance(message, Row):
                del self.pending[message.key]
                message = message.model_copy(
                    update={"device": facts["device"], "worker": self.name}
                )
            send(message)

        while self.pending:
            self.running, before = [], len(self.pending)
            job = Measure(case, facts["ceilings"], rows.keys() - self.pending)
            try:
                self.host.run(job, relay, case.parameters.timeout)
            except Lost as error:
                for key in self.running:
                    if row := self.pending.get(key):
                        relay(failed(row, str(error)))
                if len(self.pending) == before:
                    raise _breakdown(error) from None


def failed(row: Row, reason: str) -> Row:
    return row.model_copy(update={"status": "failed", "reason": reason})


def _breakdown(error: Lost) -> Breakdown:
    return Breakdown(f"the worker stopped outside any contender: {error}")
