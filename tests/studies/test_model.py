"""The model study, on models small enough to check against the slow and obvious way."""

import copy
import itertools
import json
import os
import random
import re
import shutil
import unicodedata

import nbformat
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import narrowlab as nl
import zimage_support
from narrowlab.bench import images as metrics
from narrowlab.bench import offset_in, timing
from narrowlab.bench.models import solver
from narrowlab.bench.models.sensitivity import sensitivity
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.runner import jobs
from narrowlab.results import store
from narrowlab.results.layerwise import ASSIGNMENT, CALIBRATED, PACE, QUALITY, SENSITIVITY, Effect
from narrowlab.studies import model as study
from support import ROOT, RowInt8, error, papermill, same_state

pytestmark = pytest.mark.xdist_group("model")

TEXT = "Le café ferme à minuit, déjà.\nA naïve fox reads the menu twice.\n" * 3
QUICK = {"device": "cpu", "isolate": False, "iterations": 1, "warmup": 0, "cache": "warm"}

CELL = 'Int6Kernel.name = "=mine</script>"; formats = ["codebook4", Int6Kernel()]'


class Lopsided(nn.Module):
    """Two layers with the same error of their own, of which one hardly matters."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.unused = (nn.Linear(256, 64) for _ in range(3))

    def forward(self, x, gain):
        return {"y": self.loud(x).relu_() + gain * self.quiet(input=x)}


class Broken(RowInt8):
    name = "broken"

    def linear(self, x, tensors, bias):
        return x.new_ones(len(x), len(tensors["weight"]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A GPT-2, which has Conv1D layers and a tied head, that reads one character a token."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("models") / "tiny"
    letters = {letter: index for index, letter in enumerate(["?", *sorted(set(TEXT))])}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)
    sizes = {"n_embd": 64, "n_inner": 64, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=len(letters), initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})


def resolve(**given):
    return study.Parameters.resolve(**QUICK | given)


def test_the_solver_finds_what_trying_everything_finds():
    draw = random.Random(0)
    for scale in (1e-12, 1e-6, 1) * 5:
        options = {
            layer: {
                bits: Effect(0, scale * draw.lognormvariate(0, 2) / 4**bits, bits * size)
                for bits in (2, 4, 8)
            }
            for layer, size in enumerate(draw.sample(range(10**4, 10**8), 5))
        }
        totals = [
            (sum(one.damage for one in mix), sum(one.bytes for one in mix))
            for mix in itertools.product(*(layer.values() for layer in options.values()))
        ]
        allowance = max(draw.choice(totals)[1] - 1, solver.least_bytes(options))
        mix = [options[layer][bits] for layer, bits in solver.solve(options, allowance).items()]
        assert len(mix) == 5 and sum(one.bytes for one in mix) <= allowance
        best = min(damage for damage, size in totals if size <= allowance)
        assert sum(one.damage for one in mix) <= best * (1 + solver.GAP)


def test_damage_is_the_kl_of_converting_one_layer_alone(folder):
    setup = study.prepare(resolve(model=folder, inputs=[TEXT], tokens=64, include="h.0"))
    task = setup.load()
    task.held_out = task.choosing
    models = {
        name: nl.quantize(copy.deepcopy(task.dense), {name: "codebook6"}) for name in setup.layers
    }
    converted = {name: model.get_submodule(name) for name, model in models.items()}
    measured = sensitivity(task, converted, probes=300, seed=0)
    assert len(measured) == 4
    for name, (rel_error, damage) in measured.items():
        assert damage == pytest.approx(task.judge(models[name]).metrics["kl_nats"], rel=0.25)
        assert 0.015 < rel_error < 0.035


def test_a_module_gets_its_bits_where_they_matter(tmp_path):
    module, x = Lopsided(), torch.randn(8, 4, 256)
    before, formats = copy.deepcopy(module), ["codebook3", "codebook5", "codebook7", Broken()]
    given = {"model": module, "formats": formats, "budget": "5.9, 2"}
    report = study.run(resolve(**given, inputs={"x": x, "gain": 0.01}, out=tmp_path / "a"))
    result, recipe = report.result, tmp_path / "a" / "recipe-5.9-bits.json"
    assert json.loads(recipe.read_text())["layers"] == {"loud": "codebook7", "quiet": "codebook3"}
    assert same_state(module, before) and module.training and module.loud.weight.requires_grad
    ours, exact = (one(x[4:], 0.01)["y"] for one in (nl.quantize(before, recipe), module))
    offsets = torch.stack([offset_in(item, [module]) for item in exact])[:, None]
    held_out = ours - offsets, exact - offsets
    reported = result.metric("rel_error", "recipe 5.9 bits", mode=QUALITY)
    assert reported == pytest.approx(error(*held_out), rel=1e-3)
    assert {row.status for row in result.rows if row.contender == "broken"} == {"wrong"}
    said = r"With 5.9 bits .* [\d.]+% in .* kB .[\d.]+% without calibration., against [\d.]+% for "
    assert re.search(said + "calibrated codebook5", report.finding)
    assert "beats codebook5 in 4 of 4 parts" in report["quality"].parts[1].markdown()
    assert "2 bits cannot be met; the smallest with these formats is 3.71 bits" in report.finding
    assert "left dense: unused" in report["sensitivity"].text

    x[4:] *= 100  # the held-out half has no say
    again = study.run(resolve(**given, inputs={"x": x, "gain": 0.01}, out=tmp_path / "b")).result
    for mode in (SENSITIVITY, ASSIGNMENT):
        assert again.select(mode=mode) == result.select(mode=mode)


def test_each_contender_is_judged_with_and_without_calibration_on_separate_inputs(tmp_path):
    module, x = (
        nn.Sequential(nn.Linear(64, 64, bias=False)),
        torch.randn(64, 8, 8) @ torch.randn(8, 64),
    )
    given = {"model": module, "formats": ["w4a16", "codebook6", RowInt8()], "budget": 6}
    report = study.run(resolve(**given, inputs=x, out=tmp_path / "a"))
    result, rows = report.result, report.result.select(mode=CALIBRATED)
    assert [row.contender for row in rows] == ["w4a16", "codebook6", "recipe 6 bits"]
    for row in rows:
        nearest = result.metric("rel_error", row.contender, mode=QUALITY)
        assert row.metrics["rel_error"] < 0.6 * nearest
    recipe = tmp_path / "a" / "recipe-6-bits.json"
    ours = nl.quantize(copy.deepcopy(module), recipe, calibration=x[16:32].split(1))
    assert error(ours(x[32:]), module(x[32:])) == pytest.approx(rows[2].metrics["rel_error"], 1e-3)
    assert "Without calibration" in report["quality"].parts[1].markdown()

    x[16:32] = torch.randn(16, 8, 64)  # which only calibration reads
    other = study.run(resolve(**given, inputs=x, out=tmp_path / "b")).result
    for mode in (SENSITIVITY, QUALITY, CALIBRATED):
        assert (other.select(mode=mode) == result.select(mode=mode)) == (mode != CALIBRATED)
    few = study.run(resolve(**given, inputs=x[:2], out=tmp_path / "c")).result
    assert {row.reason for row in few.rows if row.mode == CALIBRATED} == {
        "the inputs are too few to set a part aside for calibration"
    }
    off = study.run(resolve(**given, inputs=x, calibrate="no", out=tmp_path / "d"))
    assert not off.result.select(mode=CALIBRATED) and "calibrat" not in off.finding


@pytest.mark.parametrize(("tokens", "lengths"), [(16, [16, 16, 40]), (1000, [64, 64, 40])])
def test_the_three_parts_of_a_text_follow_one_another(folder, tokens, lengths):
    from transformers import AutoTokenizer

    given = {"tokens": tokens, "calibration_tokens": 40, "context": 8}
    task = study.prepare(resolve(model=folder, inputs=[TEXT], **given)).load()
    parts = task.choosing, task.held_out, task.calibrating
    ids = [torch.cat([call.kwargs["input_ids"] for call in part]).flatten() for part in parts]
    assert list(map(len, ids)) == lengths
    assert (
        torch.cat(ids).tolist()
        == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids[: sum(lengths)]
    )


def test_a_time_budget_buys_speed_where_it_hurts_least(tmp_path, monkeypatch):
    def sample_us(clock):  # by the row and the bit
        call = next(clock.calls)
        bits = getattr(getattr(call.func, "format", None), "bits", 32)
        return float(bits * len(call.args[0])) if isinstance(call.func, nn.Module) else 1.0

    monkeypatch.setattr(timing.WallClock, "sample_us", sample_us)
    given = {"model": Lopsided(), "inputs": {"x": torch.randn(8, 4, 256), "gain": 0.01}}
    given |= {"formats": "codebook3 codebook7", "budget": "0.4ms, 100 µs, 1 s", "batch_size": 10}
    report = study.run(resolve(**given, calibrate=False, out=tmp_path / "a"))
    (paced,) = report.result.select(mode=PACE)
    assert paced.series == {"fp32": [1280] * 2, "codebook3": [120] * 2, "codebook7": [280] * 2}
    recipe = json.loads((tmp_path / "a" / "recipe-0.4-ms.json").read_text())
    assert recipe["layers"] == {"loud": "codebook7", "quiet": "codebook3"}
    assert report.result.metric("layers_us", "recipe 0.4 ms") == 400
    assert "for codebook3 at 0.24 ms" in report.finding and "fits in 1 s as it is" in report.finding
    assert (
        "100 us cannot be met; with these formats the layers take at least 0.24 ms"
        in report.finding
    )

    result = report.result  # a resumed run keeps to the times that it has
    result.rows, result.complete = [*result.select(mode=SENSITIVITY), paced], False
    store.write(result, tmp_path / "a")
    monkeypatch.setattr(timing.WallClock, "sample_us", lambda _: 1.0)
    again = study.run(resolve(**given, calibrate=False, resume=tmp_path / "a", out=tmp_path / "b"))
    assert again.result.metric("layers_us", "recipe 0.4 ms") == 400


def test_convolutions_and_repeated_layers_are_timed(tmp_path, device):
    twice = nn.Conv2d(16, 16, 3, padding=1)
    given = {"model": nn.Sequential(twice, twice, nn.Flatten(), nn.Linear(256, 64))}
    given |= {"inputs": torch.randn(4, 16, 4, 4), "convolutions": True, "formats": "w4a16 w8a16"}
    result = study.run(resolve(**given, budget="6, 1 s", device=str(device), out=tmp_path)).result
    (paced,) = result.select(mode=PACE)
    assert [len(times) for times in paced.series.values() if min(times) > 0] == [2, 2, 2]
    assert result.metric("layers_us", "recipe 6 bits") > 0


def test_a_format_that_crashed_a_worker_is_not_tried_again(tmp_path):
    given = {"model": nn.Linear(256, 64), "inputs": torch.randn(4, 256), "budget": 8}
    given["formats"] = "codebook4 codebook6"
    result = study.run(resolve(**given, out=tmp_path / "a")).result
    result.rows = result.select(mode=SENSITIVITY)
    crash = {"status": "failed", "reason": "it crashed", "series": {}, "metrics": {}}
    result.rows[-1], result.complete = result.rows[-1].model_copy(update=crash), False
    store.write(result, tmp_path / "a")
    rows = study.run(resolve(**given, resume=tmp_path / "a", out=tmp_path / "b")).result.rows
    reasons = {row.reason for row in rows if row.contender == "codebook6"}
    assert reasons == {"it crashed", "it failed earlier in this run: it crashed"}
    recipe = json.loads((tmp_path / "b" / "recipe-8-bits.json").read_text())
    assert recipe["layers"] == {"": "codebook4"}


def test_another_model_in_a_folder_of_the_same_name_does_not_resume(folder, tmp_path):
    first, other = (shutil.copytree(folder, tmp_path / one / "final") for one in ("exp1", "exp2"))
    weights = load_file(folder / "model.safetensors")
    weights["transformer.h.1.mlp.c_fc.weight"][3, 5] += 1
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    given = {"inputs": [TEXT], "formats": "w8a16", "budget": 12, "tokens": 32, "include": "h.0.mlp"}
    rows = study.run(resolve(**given, model=first, out=tmp_path / "a")).result.rows
    given |= {"resume": tmp_path / "a", "out": tmp_path / "b"}
    with pytest.raises(ParameterError, match="resume: model is not what that run measured"):
        study.run(resolve(**given, model=other))
    assert study.run(resolve(**given, model=first)).result.rows == rows


@pytest.mark.gpu
def test_a_recipe_is_found_on_a_gpu(folder, tmp_path):
    given = {"model": folder, "inputs": [TEXT], "formats": "codebook3 w4a16 convrot8", "budget": 7}
    result = study.run(resolve(**given, device="cuda", context=32, out=tmp_path)).result
    assert {row.status for row in result.rows} == {"ok"}
    assert result.metric("kl_nats", "recipe 7 bits") < result.metric("kl_nats", "w4a16")


def test_a_pipeline_is_judged_on_the_images_of_other_prompts(tmp_path, monkeypatch):
    def unavailable(pixels):
        raise metrics.Unavailable("not in this test")

    for name in ("load_lpips", "load_dinov2"):
        monkeypatch.setattr(metrics, name, unavailable)
    given = {"model": zimage_support.save_pipeline(tmp_path / "tiny"), "include": "layers.0"}
    given |= {"resolution": 32, "steps": 2, "images": 1, "formats": ["codebook3", RowInt8()]}
    with pytest.raises(ParameterError, match="inputs: give two prompts or more"):
        study.run(resolve(**given, inputs="a red fox"))
    report = study.run(resolve(**given, inputs="a red fox\na blue fox", out=tmp_path / "run"))
    assert all(row.status == "ok" for row in report.result.rows)
    small, mixed = (report.result.metric("psnr_db", one) for one in ("codebook3", "recipe 5 bits"))
    assert small < mixed and len(report["pictures"].parts[0].sheets) == 6
    assert report.result.metric("psnr_db", "codebook3", mode=CALIBRATED) > small


@pytest.mark.slow
def test_the_notebook_runs_the_guides_triton_kernel_from_a_cell(folder, tmp_path, open_offline):
    pytest.importorskip("triton")
    notebook = nbformat.read(ROOT / "notebooks" / "model.ipynb", 4)
    guide = re.findall(r"```py\w*\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S)
    notebook.cells[3:3] = map(nbformat.v4.new_code_cell, (guide[0], guide[-1], CELL))
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    (text := tmp_path / "menu.txt").write_text(TEXT, encoding="utf-8")
    given = {"model": folder, "inputs": text, "budget": "7", "cache": "warm"}
    given |= {"tokens": "16", "context": "8", "include": "mlp", "iterations": "1", "warmup": "0"}
    arguments = [word for name, value in given.items() for word in ("-p", name, value)]
    env = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    done = papermill(tmp_path / "mine.ipynb", tmp_path, *arguments, env=env)
    assert done.returncode == 0, done.stderr
    result = store.read(tmp_path / "run")
    assert all(row.status == "ok" for row in result.rows)
    assert result.parameters["inputs"].startswith("menu.txt, CRC ")
    assert result.metric("kl_nats", "recipe 7 bits") < result.metric("kl_nats", "codebook4")
    recipe = (tmp_path / "run" / "recipe-7-bits.json").read_text()
    assert set(json.loads(recipe)["layers"].values()) == {"codebook4", "=mine</script>"}

    page = open_offline(tmp_path / "run" / "report.html")
    assert "a recipe gives tiny a held-out KL of" in page.locator(".finding").inner_text()
    page.locator(".chart .hm").nth(1).wait_for(state="attached")
    assert page.locator("#quality td", has_text="=mine</script>").count() == 1
    usage = 'nl.quantize(model, "recipe-7-bits.json", formats=[my_format], calibration=batches)'
    assert usage in page.inner_text("#recipes")
    study.run(study.Parameters.resolve(replay=tmp_path / "run", out=tmp_path / "again"))
    assert (tmp_path / "again" / "recipe-7-bits.json").read_text() == recipe


def test_a_budget_that_cannot_be_met_says_the_smallest_that_can(folder):
    given = {"model": folder, "inputs": [TEXT]}
    with pytest.raises(ParameterError, match=r"budget: 4 bits cannot be met") as refusal:
        study.prepare(resolve(**given, budget=4))
    bits, megabytes = re.findall(r"([\d.]+) (?:bits a|MB)", str(refusal.value))
    study.prepare(resolve(**given, budget=f"{bits}, {megabytes} MB"))
    for budget in (float(bits) - 0.01, f"{float(megabytes) - 0.01} MB"):
        with pytest.raises(ParameterError, match="cannot be met"):
            study.prepare(resolve(**given, budget=budget))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (4.5, ["4.5 bits"]),
        ("4.5,6 bits per weight", ["4.5 bits", "6 bits"]),
        ([6, "180mb", "1.5 GiB"], ["6 bits", "180 MB", "1.5 GiB"]),
        ("5ms, 300 µs 1.5 S", ["5 ms", "300 us", "1.5 s"]),
        (2e8, ["200000000 bytes"]),
    ],
)
def test_budgets_are_read_as_typed(typed, meant):
    assert resolve(budget=typed).stored()["budget"] == meant


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "menu.txt"
    spaced, decomposed = TEXT.replace("\n", " \r\n\r\n"), unicodedata.normalize("NFD", TEXT)
    for text in (TEXT, "\ufeff" + TEXT, "\n" + spaced, decomposed, TEXT.replace(" ", "\xa0")):
        path.write_bytes(text.encode())
        assert resolve(inputs=str(path)).lines() == TEXT.splitlines()
    path.write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(ParameterError, match=r"inputs: .*menu\.txt is not UTF-8"):
        resolve(inputs=path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"budget": 180}, "budget: 180 needs a unit"),
        ({"budget": "1,5 GB"}, "budget: commas separate"),
        ({"budget": "1,5 s"}, "budget: commas separate"),
        ({"batch_size": 4}, "batch_size: it is for a time budget"),
        ({"budget": "-4"}, "budget: '-4' is not a budget"),
        ({"inputs": "notes.txt"}, "inputs: there is no file notes.txt"),
        ({"inputs": ["A fox"]}, "inputs: the text has 5 tokens"),
        ({"inputs": torch.ones(2, 4)}, "inputs: a batch goes with an nn.Module"),
        ({"min_features": 100}, "model: it has no layer to convert"),
        ({"model": ROOT / "docs"}, "model: .* has neither config.json"),
        ({"model": "./no such folder"}, "model: .* is neither a folder nor a model"),
        ({"model": nn.Linear(16, 16)}, "inputs: a module needs a batch"),
        ({"model": nn.Linear(16, 16), "inputs": torch.ones(1, 16)}, "inputs: .* two items"),
        ({"formats": "bf16"}, "formats: a recipe needs"),
    ],
)
def test_bad_input_stops_before_measuring(folder, tmp_path, given, message):
    with pytest.raises(ParameterError, match=message):
        study.run(resolve(**{"model": folder, "out": tmp_path / "run"} | given))
    assert not (tmp_path / "run").exists()
