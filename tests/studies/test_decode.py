import pytest
import transformers

from experts_support import mixture_model
from hub_support import gpt2, llama
from narrowlab import cells
from narrowlab.bench import ParameterError
from narrowlab.bench.generation.parameters import Parameters
from narrowlab.bench.generation.source import Source
from narrowlab.integrations.fusion.language import session
from narrowlab.results import store
from support import ROOT, papermill

SMALL = {"weights": "random", "context": "9, 20", "batch": "1, 3", "new_tokens": 4, "iterations": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = llama(head_dim=64, architectures=["LlamaForCausalLM"], initializer_range=0.1).config
    config.save_pretrained(path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.mark.slow
def test_the_notebook_measures_checks_and_reports(folder, tmp_path, open_offline):
    given = SMALL | {"model": folder, "device": "cpu", "compile": True, "isolate": False}
    arguments = [word for name, value in given.items() for word in ("-p", name, str(value))]
    done = papermill(ROOT / "notebooks" / "decode.ipynb", tmp_path, *arguments)
    assert done.returncode == 0, done.stderr
    result = store.read(tmp_path / "run")
    assert {(row.contender, row.reason) for row in result.rows if row.status != "ok"} == {
        ("torchao int4", "torchao's int4 needs a CUDA device and bf16"),
        ("fp32", "transformers does not compile it on this device"),
    }
    (row,) = result.select("w4a16 fused", {"batch": 3, "context": 9}, {"pass": "generate"})
    assert row.metrics["kernel_error"] < 1e-5 and 0.01 < row.metrics["rel_error"] < 0.5
    assert len(row.series) == 6 and "attention_step" in row.impl
    (dense,) = result.select("fp32", {"batch": 3, "context": 9}, {"pass": "generate"})
    weights = 4 * 64 * 128 + 3 * 64 * 104 + 2 * 64 + 48 * 64
    assert dense.metrics["step_bytes"] == 4 * (weights + 3 * 11 * 2 * 128)

    page = open_offline(tmp_path / "run" / "report.html")
    assert "tokens a second (4 after 1 × 9 tokens)" in page.locator(".finding").inner_text()
    assert page.locator(".chart:has(.trace)").count() == 2


@pytest.mark.gpu
def test_every_contender_passes_its_check_on_a_gpu(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=304)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    given = SMALL | {"model": tmp_path, "batch": 1, "context": 9, "formats": "w4a16"}
    parameters = Parameters.resolve(**given, compile=False, isolate=False, out=tmp_path / "run")
    rows = cells.execute("decode", "experiment", {})["run"](parameters).frame()
    assert set(rows.status) == {"ok"} and "torchao int4" in set(rows.contender), set(rows.reason)


@pytest.mark.parametrize("family", [pytest.param("Mixtral", marks=pytest.mark.slow), "Qwen3Moe"])
def test_a_step_reads_only_the_experts_that_it_chooses(family, tmp_path):
    model = mixture_model(family, num_hidden_layers=1, architectures=[f"{family}ForCausalLM"])
    model.config.save_pretrained(tmp_path)
    given = SMALL | {"model": tmp_path, "batch": 1, "context": 9, "formats": "w4a16 codebook4"}
    parameters = Parameters.resolve(**given, device="cpu", isolate=False, out=tmp_path / "run")
    result = cells.execute("decode", "experiment", {})["run"](parameters).result
    left = {row.contender for row in result.rows if row.status != "ok"}
    assert left == {"codebook4", "codebook4 fused", "torchao int4"}
    (row,) = result.select("fp32 fused", {"batch": 1, "context": 9}, {"pass": "generate"})
    count, inner = (4, 128) if family == "Mixtral" else (8, 96)
    others = 128 * (384 + count + 2 + 64) + 128 * (family == "Qwen3Moe")
    assert row.metrics["step_bytes"] == 4 * (2 * 3 * 128 * inner + others + 11 * 2 * 64)
    assert {"norm+router", "experts"} < set(row.series)


def test_a_step_that_forgets_its_position_is_wrong(folder, tmp_path, monkeypatch):
    turns_at = session.turns_at
    monkeypatch.setattr(
        session, "turns_at", lambda model, at: turns_at(model, at * (at.shape[1] > 1))
    )
    given = SMALL | {"model": folder, "batch": 1, "context": 9, "peers": False, "isolate": False}
    parameters = Parameters.resolve(**given, device="cpu", out=tmp_path)
    rows = cells.execute("decode", "experiment", {})["run"](parameters).frame()
    assert set(rows[rows.status == "wrong"].contender) == {"fp32 fused", "w4a16 fused"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "llama-3.1-8b", "weights": "pretrained"}, "weights: Llama-3.1-8B is only sizes"),
        ({"model": "qwen3-30b-a3b", "weights": "pretrained"}, "weights: Qwen3-30B-A3B is only"),
        ({"new_tokens": 1}, "new_tokens: "),
        ({"batch": "1, 4000000000"}, "batch: the run needs about"),
        ({"context": 4 * 10**9}, "context: the run needs about"),
        ({"weights": "pretrained"}, "model: .* is damaged"),
        ({"model": gpt2}, "model: .* is a GPT2Model that nl.fuse cannot take"),
    ],
)
def test_bad_parameters_stop_it_before_it_measures(given, message, folder, tmp_path):
    if given.get("model") is gpt2:
        gpt2().save_pretrained(tmp_path)
        given = {"model": tmp_path}
    with pytest.raises(ParameterError, match=message):
        Source.find(Parameters.resolve(**SMALL | {"model": folder, "device": "cpu"} | given))
