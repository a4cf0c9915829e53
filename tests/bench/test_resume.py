"""A run resumes only what would measure the same."""

import numpy as np
import pytest
import torch

from narrowlab import bench
from narrowlab.bench.checksum import checksum_of_model
from narrowlab.bench.runner import jobs
from narrowlab.results import store

QUICK = {"device": "cpu", "dtype": "fp32", "isolate": False, "cache": "warm", "iterations": 1}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})
    monkeypatch.setenv(store.ROOT_VARIABLE, str(tmp_path / "reports"))


@bench.study("Is it the same?", baseline=torch.abs)
def absolute(case, contender, M, data=None):
    return bench.Timed(contender, case.randn(M, 8))


def cut_short(**given):
    """The folder of a run that stopped after the first of its two cases."""
    report = absolute.run(M=[1, 2], **QUICK | given)
    report.result.rows, report.result.complete = report.result.select(case={"M": 1}), False
    store.write(report.result, report.folder)
    return report.folder


def test_another_thread_count_is_refused_and_leaves_no_folder():
    first, threads = cut_short(), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with pytest.raises(bench.ParameterError, match=f"threads {threads}, .* {threads + 1};"):
            absolute.run(M=[1, 2], resume=first, **QUICK)
    finally:
        torch.set_num_threads(threads)
    assert list(first.parent.iterdir()) == [first]
    result = absolute.run(M=[1, 2], resume=first, **QUICK).result
    assert result.complete and len(result.rows) == 4 and result.rows[:2] == store.read(first).rows


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"device": "an older CPU"}, "device an older CPU, and this one"),
        ({"capability": "SSE"}, "capability SSE, and this one"),
        ({"versions": {"narrowlab": "0.0"}}, "narrowlab 0.0, and this one"),
    ],
)
def test_another_machine_or_version_is_refused(facts, message):
    earlier = store.read(first := cut_short())
    earlier.environment |= facts
    store.write(earlier, first)
    with pytest.raises(bench.ParameterError, match=f"resume: that run had {message}"):
        absolute.run(M=[1, 2], resume=first, **QUICK)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_data_that_differs_in_one_value_is_refused(kind):
    values = [0.0] * 10_000
    first = cut_short(fixed={"data": kind(values)})
    assert absolute.run(M=[1, 2], fixed={"data": kind(values)}, resume=first, **QUICK).result.rows
    values[4321] = 1.0
    with pytest.raises(bench.ParameterError, match="resume: data is not what that run measured"):
        absolute.run(M=[1, 2], fixed={"data": kind(values)}, resume=first, **QUICK)


def test_a_pipeline_is_known_by_the_weights_of_its_parts_and_not_by_its_place(tmp_path):
    for name, weights in (("a", b"one"), ("moved", b"one"), ("tuned", b"two")):
        (tmp_path / name / "unet").mkdir(parents=True)
        (tmp_path / name / "model_index.json").write_text("{}")
        (tmp_path / name / "unet" / "model.safetensors").write_bytes(weights)
    original, moved, tuned = (checksum_of_model(tmp_path / one) for one in ("a", "moved", "tuned"))
    assert original == moved != tuned
