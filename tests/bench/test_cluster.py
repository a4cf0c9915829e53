"""Sweeps on dask.distributed. Everything here listens on loopback."""

import logging
import os
import signal
import socket
import time
from contextlib import contextmanager
from unittest import mock

import dask.config
import psutil
import pytest
import torch
from distributed import LocalCluster

from narrowlab.bench import scheduler
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner.hosts import START
from narrowlab.results import store
from narrowlab.studies import micro, vram_drift
from support import RowInt8

pytestmark = pytest.mark.xdist_group("cluster")


@contextmanager
def start(**options):
    """A cluster such as a user would start. dask writes to our environment, so that is put back."""
    hidden = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),
        LocalCluster(silence_logs=logging.CRITICAL, **hidden, **options) as cluster,
    ):
        yield cluster


def parameters(out, **given):
    defaults = {"device": "cpu", "shapes": "256x256", "M": "1,2,3,4", "formats": "convrot8"}
    defaults |= {"train": False, "cache": "warm", "iterations": 3, "warmup": 0, "dtype": "fp32"}
    return micro.Parameters.resolve(out=out, **(defaults | given))


def watched(act):
    """A format from a notebook cell, which calls `act` with the number of tokens."""

    class Format(RowInt8):
        def linear(self, x, tensors, bias):
            act(len(x))
            return x @ self.dequantize(tensors, None).to(x.dtype).T

    return Format()


def measuring_processes():
    found = []
    for process in psutil.process_iter(["cmdline"]):
        is_measuring = START in (process.info["cmdline"] or ())
        if is_measuring and psutil.Process() in process.parents():
            found.append(process)
    return found


@pytest.fixture(scope="module")
def two_workers():
    """With spare threads, which must not let cases overlap."""
    with start(n_workers=2, threads_per_worker=2, memory_limit=0) as cluster:
        yield cluster


@pytest.mark.slow
def test_two_workers_match_a_serial_run_although_one_is_killed(two_workers, tmp_path):
    calls, killed = tmp_path / "calls", tmp_path / "killed"

    def kill_the_worker_once(tokens):
        with calls.open("a") as file:
            file.write(f"{tokens} {os.getppid()}\n")
        if tokens == 3 and not killed.exists():
            killed.write_text(str(os.getppid()))
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)

    serial, spread = (
        micro.run(parameters(tmp_path / name, formats=["convrot8", "fp8", format], **given)).result
        for name, format, given in (
            ("serial", watched(int), {"isolate": False}),
            ("spread", watched(kill_the_worker_once), {"cluster": two_workers.scheduler_address}),
        )
    )

    def outline(result):
        return [(row.key, row.status, row.reason, row.device) for row in result.rows]

    assert spread.complete and outline(spread) == outline(serial)
    for name in ("rel_error", "kernel_error", "weight_error"):
        ours, theirs = ([row.metrics[name] for row in run.select()] for run in (spread, serial))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    assert {row.device for row in spread.rows} == {serial.environment["device"]}
    placed = {(row.case["M"], row.worker) for row in spread.rows}
    assert len(placed) == 4 and {worker for _, worker in placed} <= {"0", "1"}
    # Each attempt at a case is one unbroken stretch of calls, and only the killed one repeats.
    lines = calls.read_text().splitlines()
    attempts = [line for line, last in zip(lines, ["", *lines], strict=False) if line != last]
    assert len(attempts) == len(set(attempts)) and f"3 {killed.read_text()}" in attempts
    assert sum(attempt.startswith("3 ") for attempt in attempts) == 2
    assert store.read(tmp_path / "spread") == spread and not measuring_processes()


@pytest.mark.slow
def test_ctrl_c_stops_the_cluster_measuring_and_a_local_one_resumes(two_workers, tmp_path):
    client, first, interrupted = os.getpid(), tmp_path / "first", tmp_path / "interrupted"

    def interrupt_once_a_case_is_stored(tokens):
        if interrupted.exists():
            return
        if (seen := tmp_path / "seen").exists() and seen.read_text() != str(tokens):
            while not store.read(first).rows:
                time.sleep(0.05)
            interrupted.touch()
            os.kill(client, signal.SIGINT)
            time.sleep(600)
        else:
            seen.write_text(str(tokens))

    given = {"formats": [watched(interrupt_once_a_case_is_stored)], "M": "1,2"}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            micro.run(parameters(first, cluster=two_workers, **given))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not psutil.wait_procs(measuring_processes(), 60)[1]
    earlier = store.read(first)
    assert not earlier.complete and len(earlier.rows) == 3

    result = micro.run(
        parameters(tmp_path / "second", cluster="LOCAL", resume=first, **given)
    ).result
    assert result.complete and len(result.select()) == 6
    assert [row for row in result.rows if row.worker != "cpu"] == earlier.rows


@pytest.mark.gpu
def test_a_local_cluster_measures_on_the_gpus_as_a_serial_run_does(tmp_path):
    serial, spread = (
        micro.run(parameters(tmp_path / name, device="cuda", dtype="bf16", **given)).result
        for name, given in (("serial", {"isolate": False}), ("spread", {"cluster": "local"}))
    )
    assert spread.complete and len(spread.select()) == len(spread.rows)
    for ours, theirs in zip(spread.rows, serial.rows, strict=True):
        assert (ours.key, ours.impl, ours.device) == (theirs.key, theirs.impl, theirs.device)
        assert ours.worker and ours.metrics.get("rel_error") == theirs.metrics.get("rel_error")


def test_a_local_cluster_listens_on_loopback_and_leaves_the_environment_alone():
    def listening():
        ours = {os.getpid(), *(child.pid for child in psutil.Process().children())}
        links = [link for link in psutil.net_connections() if link.pid in ours]
        return {link.laddr for link in links if link.status == psutil.CONN_LISTEN}

    variables, before = dict(os.environ), listening()
    with scheduler.connect("local", "cpu", 60) as client:
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        threads = client.run(lambda: os.environ.get("OMP_NUM_THREADS"))
        assert list(threads.values()) == [variables.get("OMP_NUM_THREADS")]
    assert dict(os.environ) == variables


@pytest.mark.slow
def test_a_case_that_kills_its_workers_fails_and_a_deserted_cluster_stops_the_run(tmp_path):
    class Deadly(RowInt8):
        def __reduce__(self):
            return os._exit, (1,)

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        start(n_workers=1, threads_per_worker=1) as cluster,
    ):
        given = parameters(tmp_path / "run", formats=[Deadly()], M=1, cluster=cluster)
        with pytest.raises(RuntimeError, match="no row was measured"):
            micro.run(given)
        reasons = {(row.status, row.reason) for row in store.read(tmp_path / "run").rows}
        assert reasons == {("failed", "1 worker died on this case")}
    with start(n_workers=0) as cluster:
        update = {"out": tmp_path / "deserted", "timeout": 1, "cluster": cluster.scheduler_address}
        with pytest.raises(RuntimeError, match="no worker for 1 s"):
            micro.run(given.model_copy(update=update))
    assert not store.read(tmp_path / "deserted").complete


def test_a_cluster_that_cannot_measure_stops_the_run_before_it_starts(two_workers, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ParameterError, match="cluster: no scheduler answers at"):
            parameters(tmp_path, cluster="{}:{}".format(*closed.getsockname()), timeout=0.5)
    with start(n_workers=0) as empty, pytest.raises(ParameterError, match="cluster: no worker"):
        parameters(tmp_path, cluster=empty, timeout=3)
    with pytest.raises(ParameterError, match="no device 'cuda:99' on the cluster's workers"):
        parameters(tmp_path, cluster=two_workers, device="cuda:99")


def test_the_workers_gpu_sets_the_preset_on_a_machine_that_has_none(monkeypatch):
    theirs = {"cuda:0": scheduler.Capacity(80 << 30, 50 << 20)}
    monkeypatch.setattr(scheduler, "remote_devices", lambda *_: theirs)
    resolved = vram_drift.Parameters.resolve(cluster="127.0.0.1:1")
    assert (resolved.device, resolved.preset) == ("cuda:0", "full")
    assert "cluster" not in resolved.stored()
    with pytest.raises(ParameterError, match=r"cuda:0 has 85\.9 GB"):
        vram_drift.Parameters.resolve(cluster="127.0.0.1:1", blocks=10**6)


@pytest.mark.parametrize(("visible", "gpus"), [("", ["0", "1"]), ("5, GPU-ab", ["5", "GPU-ab"])])
def test_a_local_cluster_has_one_worker_for_each_visible_gpu(visible, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv(scheduler.VISIBLE, visible)
    workers = scheduler.local_workers("cuda:0")
    assert [variables[scheduler.VISIBLE] for variables in workers.values()] == gpus
