"""Handing cases to the workers of a dask.distributed cluster, one task a case."""

import os
import time
import uuid
from collections import deque
from collections.abc import Collection, Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from narrowlab.bench.runner import dask_runner, transport
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.dask_runner import Order, Outcome
from narrowlab.bench.runner.device_runner import failed
from narrowlab.results.wording import count, describe

# A study's `threads` reaches the measuring process through these.
FORWARDED = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MKL_DYNAMIC")
POLL_S = 0.1


def outcomes(
    client: Any, cases: list[CaseSpec], settled: Collection[str], timeout_s: float
) -> Generator[Outcome, None, None]:
    """As they finish. The scheduler gives the case of a worker that dies to another."""
    run = uuid.uuid4().hex
    variables = {name: os.environ[name] for name in FORWARDED if name in os.environ}
    left, staffed_at = deque(cases), time.monotonic()
    waiting: dict[Any, CaseSpec] = {}
    try:
        while left or waiting:
            if workers := len(client.nthreads()) if client.status == "running" else 0:
                staffed_at = time.monotonic()
            elif time.monotonic() - staffed_at > timeout_s:
                raise RuntimeError(f"the cluster has had no worker for {timeout_s:g} s")
            # No more than can run: dask blames a worker's death on every task in its queue.
            while left and len(waiting) < max(workers, 1):
                case = left.popleft()
                keys = {key for key in case.blank_rows() if key in settled}
                order = Order(run, transport.dumps(case), keys, variables)
                waiting[client.submit(dask_runner.measure, order, pure=False)] = case
            time.sleep(POLL_S)
            for future in [future for future in waiting if future.done()]:
                with suppress(TimeoutError):  # its worker died with the answer; it runs again
                    outcome = _outcome(future, waiting[future], settled, timeout_s)
                    del waiting[future]
                    yield outcome
    except (OSError, CancelledError) as error:
        raise RuntimeError(f"the cluster was lost ({describe(error)})") from None
    finally:
        if client.status == "running":
            with suppress(OSError):  # a worker that cannot be reached has nothing to stop
                client.cancel(list(waiting))
                client.run(dask_runner.dismiss, run, on_error="ignore")


def _outcome(future: Any, case: CaseSpec, settled: Collection[str], timeout_s: float) -> Outcome:
    from distributed import KilledWorker

    try:
        return future.result(timeout_s)
    except KilledWorker as error:
        reason = f"{count(error.allowed_failures + 1, 'worker')} died on this case"
        rows = [row for key, row in case.blank_rows().items() if key not in settled]
        return Outcome(messages=[failed(row, reason) for row in rows])
