import pytest
import tokenizers
import transformers

from hub_support import llama
from narrowlab import cells
from narrowlab.bench import ParameterError
from narrowlab.bench.attention.parameters import Parameters
from narrowlab.bench.attention.source import Source
from narrowlab.results import store
from support import ROOT, papermill

SMALL = {
    "sizes": "4x40, 4 × 200",
    "context": 150,
    "iterations": 1,
    "isolate": False,
    "cache": "warm",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    llama(head_dim=64, num_key_value_heads=1, initializer_range=0.1).save_pretrained(path)
    letters = {letter: index for index, letter in enumerate("?abcdefghijklmnopqrstuvwxyz")}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(path)
    return path


def test_the_notebook_measures_checks_and_reports(folder, tmp_path, open_offline):
    given = SMALL | {"model": folder, "device": "cpu", "dtype": "float32", "out": tmp_path / "run"}
    report = cells.execute("attention", "experiment", {})["run"](Parameters.resolve(**given))
    cells.execute("attention", "report", {"report": report})
    result = store.read(tmp_path / "run")
    unmeasured = {(row.contender, row.status) for row in result.rows if row.status != "ok"}
    assert unmeasured == {("comfy-kitchen", "skipped"), ("SageAttention", "skipped")}
    for data, metric in [("sink", "rel_error"), ("model", "rel_error"), ("predictions", "kl_nats")]:
        dense, bf16, fp8 = (
            result.select(name, {"data": data})[-1].metrics[metric]
            for name in ("flash", "pv=bf16", "pv=fp8")
        )
        assert dense < bf16 < fp8 < 0.04

    page = open_offline(tmp_path / "run" / "report.html")
    finding = page.locator(".finding").inner_text()
    assert "attention with pv=fp8 runs at" in finding
    kl = result.select("pv=fp8", {"data": "predictions"})[0].metrics["kl_nats"]
    assert f"{kl:.2g} with pv=fp8" in finding
    assert page.locator(".chart:has(.trace)").count() == 2
    assert "dense" in page.locator("#kl").inner_text()


@pytest.mark.slow
def test_smollm2_loses_little(tmp_path):
    done = papermill(ROOT / "notebooks" / "attention.ipynb", tmp_path, "-p", "data", "model")
    assert done.returncode == 0, done.stderr
    rows = store.read(tmp_path / "run").select("pv=fp8", {"data": "predictions"})
    assert 0 < rows[0].metrics["kl_nats"] < 0.003


def test_a_contender_that_ignores_the_causal_flag_is_wrong(device, tmp_path):
    names = cells.execute("attention", "experiment", {})
    names["OURS"]["pv=fp8"] = lambda *qkv, is_causal: names["OURS"]["pv=bf16"](*qkv)
    given = SMALL | {"data": "gaussian", "causal": True, "device": device.type, "out": tmp_path}
    rows = names["run"](Parameters.resolve(**given)).frame()
    assert set(rows[rows.status.isin(["wrong", "failed"])].contender) == {"pv=fp8"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sizes": "4096"}, "sizes: '4096' is not heads×tokens"),
        ({"sizes": "12x4e9"}, "sizes: the run needs about"),
        ({"head_dim": 80}, "head_dim: 80 is unknown"),
        ({"data": "sinks"}, "did you mean 'sink'"),
        ({"context": "4k"}, "context: too long .* 2048"),
    ],
)
def test_bad_parameters_stop_it_before_it_measures(given, message, folder):
    with pytest.raises(ParameterError, match=message):
        Source.find(Parameters.resolve(**SMALL | {"model": folder, "device": "cpu"} | given))
