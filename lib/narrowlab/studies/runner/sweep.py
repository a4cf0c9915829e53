"""All the cases of a run, recorded as their rows arrive."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from narrowlab.results import store
from narrowlab.results.schema import Result, Row
from narrowlab.studies.parameters import Parameters
from narrowlab.studies.runner.cases import Case
from narrowlab.studies.runner.hosts import START_TIMEOUT_S, InProcess, Lost, Worker
from narrowlab.studies.runner.jobs import Measure, Survey
from narrowlab.studies.runner.turns import Files, Running

LOG_FILE = "worker.log"
REDRAW_S = 0.5


class Sweep:
    def __init__(self, result: Result, parameters: Parameters, folder: Path) -> None:
        self.result, self.parameters, self.folder = result, parameters, folder
        self.host = Worker(folder / LOG_FILE) if parameters.isolate else InProcess()
        self.pending: dict[str, Row] = {}  # the current case's rows that have not arrived
        self.running: list[str] = []
        self.unsaved, self.drawn_at = False, 0.0

    def run(self, cases: list[Case]) -> None:
        """Whatever stops this, the rows that finished are in the result file."""
        total = sum(len(case.rows(entry)) for case in cases for entry in case.entries)
        # A text bar shows in JupyterLab and in papermill's log alike.
        self.bar = tqdm(
            total=total, desc=self.result.study, unit="row", file=sys.stdout, smoothing=0
        )
        try:
            store.write(self.result, self.folder)
            self._survey()
            for case in cases:
                self._measure(case)
            self.result.complete = True
        finally:
            self.host.close()
            store.write(self.result, self.folder)
            self.bar.set_postfix_str("", refresh=False)
            self.bar.close()

    def _survey(self) -> None:
        survey = Survey(self.parameters.torch_device, self.parameters.torch_dtype)
        try:
            self.host.run(survey, self.result.environment.update, START_TIMEOUT_S)
        except Lost as error:
            raise RuntimeError(self._nobodys_fault(error)) from None

    def _measure(self, case: Case) -> None:
        """After a loss the survivors start again, so that they still take turns in one process."""
        rows = {row.key: row for entry in case.entries for row in case.rows(entry)}
        self.pending = dict(rows)
        while self.pending:
            self.running, before = [], len(self.pending)
            job = Measure(case, self.result.environment["ceilings"], rows.keys() - self.pending)
            try:
                self.host.run(job, self._receive, self.parameters.timeout)
            except Lost as error:
                for key in self.running:
                    if row := self.pending.get(key):
                        self._receive(
                            row.model_copy(update={"status": "failed", "reason": str(error)})
                        )
                if len(self.pending) == before:
                    raise RuntimeError(self._nobodys_fault(error)) from None
            self._save()

    def _receive(self, message: Running | Files | Row) -> None:
        if isinstance(message, Files):
            self.result.files |= message.contents
            return
        if isinstance(message, Row):
            del self.pending[message.key]
            self.result.rows.append(message)
            self.unsaved = True
            self.bar.update()
            return
        self.running = message.keys
        self._save()  # once for each batch of rows, as the next step starts
        if time.monotonic() - self.drawn_at > REDRAW_S:
            self.drawn_at = time.monotonic()
            row = self.pending[message.keys[0]]
            case = " ".join(f"{name}={value}" for name, value in row.case.items())
            self.bar.set_postfix_str(f"{message.activity} {row.contender}, {case}")

    def _save(self) -> None:
        if self.unsaved:
            self.unsaved = False
            store.write(self.result, self.folder)

    def _nobodys_fault(self, error: Lost) -> str:
        return f"the worker stopped outside any contender: {error}; see {self.folder / LOG_FILE}"
