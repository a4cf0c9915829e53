import os
import re
import subprocess
import sys

import pytest
import torch

from narrowlab.bench.parameters import ParameterError
from narrowlab.results import store
from narrowlab.results.schema import Result, Row
from narrowlab.runtime import cpp
from narrowlab.studies import codebook
from narrowlab.views.report import draw
from support import NAMES, ROOT


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codebook")
    given = {
        "device": "cpu",
        "bits": 3,
        "rows": "1,8",
        "bias": "yes",
        "threads": 1,
        "cache": "warm",
    }
    command = [sys.executable, "-m", "papermill", "codebook.ipynb", folder / "out.ipynb"]
    for name, value in (given | {"out": folder / "run"}).items():
        command += ["-p", name, str(value)]
    done = subprocess.run(command, cwd=ROOT / "notebooks", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "run"


@pytest.mark.xdist_group("codebook notebook")
class TestNotebook:
    def test_every_contender_and_format_is_measured(self, run):
        result = store.read(run)
        assert result.complete and {row.status for row in result.rows} == {"ok"}
        assert result.contenders == ["bf16", "packed", "decode_each_call", "fp32", *NAMES]
        (row,) = result.select("packed", {"rows": 8})
        sizes = [row.metrics[f"{part}_bytes"] for part in ("indices", "norms", "centroids")]
        assert sizes == [512 * 512 * 3 // 8, 1024, 32]
        assert (row.impl, row.metrics["threads"]) == (f"matmul={cpp.instruction_sets()[0]}", 1)
        for name in NAMES:
            bits, error = (result.metric(key, name) for key in ("bits_per_weight", "weight_error"))
            assert 2**-bits < error < 8 * 2**-bits

    def test_the_report_works_offline(self, run, open_offline):
        page = open_offline(run / "report.html")
        finding = page.locator(".finding").inner_text()
        assert re.search(
            r"(?s)a 3-bit weight .* at rows = 1.* 19% of the memory, .*% weight error", finding
        )
        assert page.locator(".chart").count() == page.locator(".chart:has(.trace)").count() == 2


def test_a_layer_of_any_shape_is_checked(tmp_path):
    given = {"in_features": 3, "out_features": 7, "bits": 5, "rows": 3, "dtype": "fp32"}
    given |= {"bias": True, "isolate": False, "cache": "warm", "iterations": 1, "out": tmp_path}
    result = codebook.run(codebook.Parameters.resolve(device="cpu", **given)).result
    for name in ("packed", "decode_each_call", "bf16"):
        assert result.metric("rmse", name) < (2**-7 if name == "bf16" else 1e-6)


def test_the_thread_count_holds_for_the_run_alone(tmp_path):
    before = torch.get_num_threads(), dict(os.environ)
    threads = 1 if before[0] > 1 else min(2, os.cpu_count())
    given = {"shapes": "16x16", "bits": 2, "rows": 1, "isolate": False, "cache": "warm"}
    parameters = codebook.Parameters.resolve(device="cpu", threads=threads, out=tmp_path, **given)
    assert codebook.run(parameters).result.metric("threads", "packed") == threads
    assert (torch.get_num_threads(), dict(os.environ)) == before


def test_the_speedup_is_over_the_faster_dense_type():
    case, mode = {"bits": 4, "rows": 1, "K": 64, "N": 64}, {"compiled": False, "clock": "wall"}
    sizes = {"indices_bytes": 1888, "norms_bytes": 128, "centroids_bytes": 32}
    rows = [
        Row(
            case=case,
            contender=name,
            mode=mode,
            samples_us=[time] * 3,
            metrics={"median_us": time, "first_call_us": 1, **sizes},
        )
        for name, time in (("bf16", 90), ("fp32", 30), ("packed", 10))
    ]
    result = Result(study="codebook", complete=True, parameters={}, environment={}, rows=rows)
    assert re.search(r" 3\.00× the dense one .*rows=1 .* 25% of the memory", draw(result).finding)
    result.rows = []
    assert "not measured" in draw(result).finding


def test_auto_is_float16_on_mps_alone(monkeypatch):
    monkeypatch.setattr("narrowlab.runtime.device.available", lambda: ["mps", "cpu"])
    resolve = codebook.Parameters.resolve
    assert [resolve(dtype="Auto", device=name).dtype for name in ("mps", "cpu")] == [
        "float16",
        "bfloat16",
    ]
    assert resolve(dtype="fp32", device="mps").dtype == "float32"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bits": "4,9"}, "bits: 9 is too large; the nearest valid value is 8"),
        ({"rows": 0}, "rows: .* nearest valid value is 1"),
        ({"threads": 10**6}, "threads: .* too large"),
        ({"dtype": "float46"}, "dtype: .* did you mean"),
        ({"rows": 10**10}, r"rows: .* try rows=\d+"),
        ({"in_features": 10**10}, "in_features: .* try a smaller layer"),
    ],
)
def test_bad_parameters_are_named(given, message):
    with pytest.raises(ParameterError, match=message):
        codebook.Parameters.resolve(**given)
