"""A contender that misbehaves costs its own rows only."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import Checked, Entry, Skipped
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.interleaved import InterleavedTimer
from narrowlab.results import store
from narrowlab.results.schema import Row
from narrowlab.studies import micro
from support import RowInt8


def misbehaving(name, act, after_calls=0):
    """A format defined as in a notebook cell, whose `linear` starts to `act` at some point."""

    class Format(RowInt8):
        calls = 0

        def linear(self, x, tensors, bias):
            self.calls += 1
            y = x @ self.dequantize(tensors, None).to(x.dtype).T
            return act(y) if self.calls > after_calls else y

    Format.name = name
    return Format()


def run(tmp_path, formats, **given):
    defaults = {"device": "cpu", "shapes": "32x256x256", "train": False, "cache": "warm"}
    defaults |= {"preset": "smoke", "iterations": 3, "out": tmp_path / "run"}
    return micro.run(micro.Parameters.resolve(formats=formats, **(defaults | given)))


def outcomes(result, clock="wall"):
    rows = [row for row in result.rows if row.mode["clock"] == clock]
    return {
        row.contender: f"{row.status}: {row.reason}" if row.reason else row.status for row in rows
    }


def test_each_kind_of_fault_costs_one_row(tmp_path):
    def meddle(y):
        torch.set_default_dtype(torch.float64)
        return y

    def complain_of_meddling(y):
        assert torch.get_default_dtype() == torch.float32
        return y

    report = run(
        tmp_path,
        [
            misbehaving("segfaults", lambda y: ctypes.string_at(0)),
            misbehaving("raises", lambda y: 1 / 0),
            misbehaving("exhausts", lambda y: torch.empty(1 << 50)),
            misbehaving("errs", lambda y: 1.1 * y),
            misbehaving("meddles", meddle),
            misbehaving("innocent", complain_of_meddling),
            misbehaving("hangs", lambda y: time.sleep(600)),
            misbehaving("dies later", lambda y: os._exit(7), after_calls=8),
            "convrot8",
            "fp8",
        ],
        timeout=15,
    )
    found = outcomes(report.result)
    assert found.pop("segfaults") == "failed: it crashed with SIGSEGV"
    assert found.pop("raises") == "failed: ZeroDivisionError: division by zero"
    assert "allocate" in found.pop("exhausts")
    assert found.pop("errs").startswith("wrong: its output is 0.1 from its reference")
    assert found.pop("hangs").startswith("failed: it hung")
    assert found.pop("dies later") == "failed: it crashed with exit status 7"
    assert found.pop("fp8").startswith("skipped: torchao cannot run fp8 on cpu")
    assert found == dict.fromkeys(["bf16", "meddles", "innocent", "convrot8", "control"], "ok")
    assert {len(row.samples_us) for row in report.result.rows if row.status == "ok"} == {3}
    assert not any(row.samples_us for row in report.result.rows if row.status != "ok")
    assert "INCOMPLETE: 5 rows failed" in report.path.read_text()
    assert store.read(tmp_path / "run") == report.result


@pytest.mark.gpu
def test_a_poisoned_context_or_a_broken_capture_costs_one_row(tmp_path):
    formats = [
        misbehaving("poisons", lambda y: y[torch.tensor([10**6], device=y.device)]),
        misbehaving("synchronizes", lambda y: y + 0 * y.sum().item()),
        "convrot8",
    ]
    result = run(tmp_path, formats, device="cuda").result
    on_device, on_wall = outcomes(result, "device"), outcomes(result)
    assert on_wall.pop("poisons").startswith("failed") and set(on_wall.values()) == {"ok"}
    assert on_device["synchronizes"].startswith("skipped") and on_device["convrot8"] == "ok"


def test_ctrl_c_keeps_the_finished_rows_and_stops_the_worker(tmp_path):
    parent = os.getpid()

    def interrupt_on_the_second_case(y):
        if len(y) == 2:
            os.kill(parent, signal.SIGINT)
            time.sleep(600)
        return y

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, [misbehaving("mine", interrupt_on_the_second_case)], M="1,2")
    finally:
        signal.signal(signal.SIGINT, handler)
    result = store.read(tmp_path / "run")
    assert not result.complete and [row.case["M"] for row in result.select()] == [1, 1, 1]
    assert "INCOMPLETE: the run stopped early" in (tmp_path / "run" / "report.html").read_text()
    assert not [
        child for child in psutil.Process().children() if "runner.worker" in str(child.cmdline())
    ]


def test_what_cannot_be_pickled_runs_in_process_and_leaves_it_as_it_was(tmp_path):
    format = RowInt8()
    format.lock = threading.Lock()
    with pytest.raises(ParameterError, match=r"mine cannot be sent.*isolate=False"):
        run(tmp_path, [format])
    before = torch.get_rng_state()
    result = run(tmp_path, [format], isolate=False, cache="both", train=True, dtype="fp32").result
    assert outcomes(result) == dict.fromkeys(["fp32", "mine", "control"], "ok")
    assert result.metric("copies", "mine", mode={"cache": "cold"}) > 1
    assert torch.equal(torch.get_rng_state(), before)


def test_compiled_rows_are_checked_like_eager_ones(tmp_path):
    result = run(tmp_path, "convrot8", compile=True, train=True, isolate=False).result
    rows = result.select("convrot8")
    assert len(rows) == 4 and len({row.metrics["rel_error"] for row in rows}) == 1
    assert all(
        not row.emulated and "gemm=" in row.impl and "reference" not in row.impl for row in rows
    )


def test_an_error_inside_a_checkpoint_does_not_reach_later_contenders():
    class Bench:
        def check(self, entry):
            x = torch.ones(2, requires_grad=True)
            if entry.contender == "raises":
                try:
                    checkpoint(lambda x: x.sin() + 1 / 0, x, use_reentrant=False)
                except ZeroDivisionError as error:
                    kept.append(error)  # as the compiler keeps its errors
                    raise Skipped("no") from None
            x.sin().sum().backward()
            return Checked("sin")

    kept, messages = [], []
    entries = [Entry(name, {}, timed=False) for name in ("raises", "innocent")]
    InterleavedTimer(
        CaseSpec({}, micro.Parameters.resolve(device="cpu"), entries, Bench), {}, messages.append
    ).run(())
    assert [row.status for row in messages if isinstance(row, Row)] == ["skipped", "ok"]


@pytest.mark.slow
def test_an_interrupted_run_resumes_in_a_folder_of_its_own(tmp_path):
    given = {"formats": ["convrot8", "fp8"], "M": "1,2,3", "isolate": False, "dtype": "fp32"}
    cut = run(tmp_path, **given).result
    # As if stopped among the second case's rows: its skipped row and one timed row had arrived.
    cut.rows, cut.complete = cut.rows[:6], False
    store.write(cut, first := tmp_path / "run")
    before = {path: path.read_bytes() for path in first.iterdir()}

    with pytest.raises(FileExistsError, match="name its folder as resume"):
        run(tmp_path, resume=first, **given)
    given |= {"out": tmp_path / "second", "resume": first}
    with pytest.raises(ParameterError, match="resume: that run has seed=0, and this one 1"):
        run(tmp_path, seed=1, **given)
    with pytest.raises(ParameterError, match=r"resume: .* no such file"):
        run(tmp_path, **given | {"resume": tmp_path / "nowhere"})
    result = run(tmp_path, timeout=99, **given).result

    assert result.complete and len(result.rows) == 12 and result.rows[:5] == cut.rows[:5]
    assert {path: path.read_bytes() for path in first.iterdir()} == before
