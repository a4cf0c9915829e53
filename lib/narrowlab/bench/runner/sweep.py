"""All the cases of a run, recorded as their rows arrive."""

import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from narrowlab.bench import scheduler
from narrowlab.bench.parameters import Parameters
from narrowlab.bench.runner import cluster
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.device_runner import Breakdown, DeviceRunner, Message
from narrowlab.bench.runner.hosts import InProcess, Worker
from narrowlab.bench.runner.interleaved import Files
from narrowlab.bench.runner.resume import AFRESH, Unlike, unlike
from narrowlab.cells import is_live
from narrowlab.results import store
from narrowlab.results.journal import Journal
from narrowlab.results.labels import case_label
from narrowlab.results.schema import Result, Row
from narrowlab.results.store import LOG_FILE

REDRAW_S = 0.5
ELSEWHERE = "from another device model, thread count or versions than the run's environment names"


class Sweep:
    def __init__(self, result: Result, parameters: Parameters, folder: Path) -> None:
        self.result, self.parameters, self.folder = result, parameters, folder
        self.settled = {row.key for row in result.rows}  # by the run that this one resumes
        self.is_elsewhere = False  # of the rows that now arrive
        self.journal, self.drawn_at = Journal(result, folder), 0.0

    def run(self, cases: list[CaseSpec]) -> None:
        """Whatever stops this, the rows that finished are in the result file."""
        self.blanks = {key: row for case in cases for key, row in case.blank_rows().items()}
        self.places = {key: at for at, case in enumerate(cases) for key in case.blank_rows()}
        left = [case for case in cases if case.blank_rows().keys() - self.settled]
        self.bar = tqdm(
            total=len(self.blanks),
            initial=len(self.settled),
            desc=self.result.study,
            unit="row",
            file=sys.stdout,
            smoothing=0,
            disable=not (is_live() or sys.stdout.isatty()),  # a log gets a line for each case
        )
        try:
            if self.parameters.cluster:
                self._on_cluster(self.parameters.cluster, left)
            else:
                self._here(left)
            self.result.complete = True
        except Breakdown as error:
            raise RuntimeError(f"{error}; see {self.folder / LOG_FILE}") from None
        finally:
            self.bar.postfix = ""
            self.bar.close()
            self.result.rows.sort(key=lambda row: self.places[row.key])
            store.write(self.result, self.folder)

    def _here(self, cases: list[CaseSpec]) -> None:
        host = Worker(self.folder / LOG_FILE) if self.parameters.isolate else InProcess()
        with closing(host):
            runner = DeviceRunner(host)
            self._meet(runner.survey(self.parameters))
            for case in cases:
                runner.measure(case, self.settled, self._receive)
                self._case_ended()

    def _on_cluster(self, address: str, cases: list[CaseSpec]) -> None:
        timeout_s, workers = self.parameters.timeout, {}
        with (
            scheduler.connect(address, self.parameters.device, timeout_s) as client,
            closing(cluster.outcomes(client, cases, self.settled, timeout_s)) as outcomes,
        ):
            for outcome in outcomes:
                if outcome.facts:
                    self._meet(outcome.facts)
                    workers[outcome.worker] = f"{outcome.worker} ({outcome.facts['device']})"
                    self.result.environment["workers"] = ", ".join(sorted(workers.values()))
                with (self.folder / LOG_FILE).open("ab") as log:
                    log.write(outcome.log)
                for message in outcome.messages:
                    self._receive(message)
                self._case_ended()
                if outcome.breakdown:
                    raise outcome.breakdown

    def _meet(self, facts: dict[str, Any]) -> None:
        """The first device to measure gives the run its environment."""
        known = self.result.environment
        if "device" not in known:
            known |= facts
        difference = unlike(known, facts, self.parameters.torch_device.type)
        self.is_elsewhere = bool(difference)
        # A cluster may mix models of GPU, and its rows are then flagged.
        is_mixed = self.parameters.cluster and facts["device"] != known["device"]
        if difference and len(self.result.rows) == len(self.settled) > 0 and not is_mixed:
            raise Unlike(f"resume: that run had {difference}; go on where it ran, or {AFRESH}")

    def _receive(self, message: Message) -> None:
        if isinstance(message, Files):
            self.result.files |= message.contents
            return
        if isinstance(message, Row):
            if self.is_elsewhere and message.device:
                message.flags = [*message.flags, ELSEWHERE]
            self.result.rows.append(message)
            self.bar.update()
            return
        self.journal.save()  # once for each batch of rows, as the next step starts
        if not self.bar.disable and time.monotonic() - self.drawn_at > REDRAW_S:
            self.drawn_at = time.monotonic()
            row = self.blanks[message.keys[0]]
            self.bar.set_postfix_str(f"{message.activity} {row.contender}, {case_label(row.case)}")

    def _case_ended(self) -> None:
        self.journal.save()
        if self.bar.disable:
            print(
                f"{self.result.study}: {len(self.result.rows)} of {len(self.blanks)} rows",
                flush=True,
            )
