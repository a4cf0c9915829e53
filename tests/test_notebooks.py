"""The notebooks as users run them: papermill, the command line, and a browser with no network."""

import contextlib
import os
import re
import subprocess
import sys

import nbformat
import pytest
from typer.testing import CliRunner

from narrowlab import batch, views
from narrowlab.cli import app
from narrowlab.results import store
from narrowlab.views.palette import colour
from support import ROOT, papermill

pytestmark = pytest.mark.xdist_group("notebooks")

TRITON_FORMAT = """
import torch, triton, triton.language as tl

@triton.jit
def widen(codes, scale, out, K: tl.constexpr):
    at = tl.program_id(0) * K + tl.arange(0, K)
    tl.store(out + at, tl.load(codes + at).to(tl.float32) * tl.load(scale))

class Mine:
    name = "mine"

    def quantize(self, weight):
        scale = weight.float().abs().max() / 127
        return {"codes": (weight / scale).round().to(torch.int8), "scale": scale}

    def dequantize(self, tensors, shape):
        assert "def widen" in widen.src
        if not tensors["codes"].is_cuda:
            return tensors["codes"] * tensors["scale"]
        out = torch.empty(shape, device=tensors["codes"].device)
        widen[(shape[0],)](tensors["codes"], tensors["scale"], out, shape[1])
        return out

formats = [Mine()]
"""


def narrowlab(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def with_cell(source, folder):
    """micro.ipynb with a cell of the user's before the contenders."""
    notebook = nbformat.read(ROOT / "notebooks" / "micro.ipynb", 4)
    notebook.cells.insert(3, nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, folder / "mine.ipynb")
    return folder / "mine.ipynb"


@pytest.fixture(scope="module")
def micro_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("micro")
    own = "import plotly.graph_objects as go\ndisplay(go.Figure(go.Bar(x=['my own bar'], y=[1])))"
    arguments = (
        "-p",
        "M",
        "1,16",
        "-p",
        "device",
        "cpu",
        "-p",
        "iterations",
        "3",
        "-p",
        "cache",
        "warm",
    )
    done = papermill(with_cell(own, folder), folder, *arguments)
    assert done.returncode == 0, done.stderr
    return folder


def test_micro_measures_every_contender(micro_run):
    result = store.read(micro_run / "run")
    assert result.complete and result.contenders == ["bf16", "convrot8", "int8", "qfloat8"]
    for name in result.contenders:
        assert len(result.select(name, mode={"pass": "inference"})) == 4
    assert not [row for row in result.rows if row.status == "failed"]


def test_the_report_works_offline(micro_run, open_offline):
    page = open_offline(micro_run / "run" / "report.html")
    assert re.search(r"\d× bf16.*% output error", page.locator(".finding").inner_text())
    assert page.locator(".chart").count() == page.locator(".chart:has(.trace)").count() == 3
    assert not page.get_by_label(re.compile("share|cloud", re.I)).count()
    red, green, blue = bytes.fromhex(colour("convrot8")[1:])
    for chart in page.locator(".chart").all():
        assert chart.locator(f".trace [style*='fill: rgb({red}, {green}, {blue})']").count()
    chart = page.locator("#speedup .chart")
    before = chart.locator(".barlayer").inner_html()
    menu = page.locator("#speedup").get_by_label("View")
    menu.select_option(menu.locator("option", has_text="training").first.inner_text())
    assert chart.locator(".barlayer").inner_html() != before


def test_an_executed_notebook_exports_with_the_users_charts(micro_run, open_offline):
    assert narrowlab("report", micro_run / "out.ipynb").exit_code == 0
    page = open_offline(micro_run / "out.html")
    assert page.locator(".chart:has(.trace)").count() == 4
    assert page.locator("body").inner_text().count("micro: ") == 4  # a line for each case
    assert page.get_by_text("my own bar").count() and not page.get_by_text("INCOMPLETE").count()


def test_plain_nbconvert_keeps_the_charts(micro_run, browser):
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--output", "plain.html"]
    subprocess.run([*command, micro_run / "out.ipynb"], check=True, capture_output=True)
    with browser.new_context(offline=True) as context:  # its template asks a CDN for MathJax
        (page := context.new_page()).goto((micro_run / "plain.html").as_uri())
        assert page.locator(".chart:has(.trace)").count() == 3


def test_a_notebook_of_the_users_own_runs_in_its_workspace(tmp_path, open_offline):
    """The guide's study: isolated, compiled, and with a wrong and a crashing contender."""
    narrowlab("init", tmp_path / "work")
    guide = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "studies.md").read_text(), re.S)[1]
    *definition, last = guide.strip().splitlines()
    assert len(list(filter(None, definition))) < 15 and last.startswith("report = ")
    everyone = "dict(builtin=builtin, mine=mine, sloppy=sloppy, crashes=crashes)"
    run = f"gelu.run({everyone}, M=M, compile=True, iterations=3, cache='warm')"
    parameters = nbformat.v4.new_code_cell("M = 1", metadata={"tags": ["parameters"]})
    sources = "from sibling import crashes", "\n".join(definition), run
    notebook = nbformat.v4.new_notebook(
        cells=[parameters, *map(nbformat.v4.new_code_cell, sources)]
    )
    nbformat.write(notebook, tmp_path / "work" / "mine.ipynb")
    (tmp_path / "work" / "sibling.py").write_text("import os\ndef crashes(x): os._exit(3)")
    (tmp_path / "given.yaml").write_text("M: [16]\r\n", encoding="utf-8-sig")
    done = narrowlab("run", tmp_path / "work" / "mine.ipynb", "-f", tmp_path / "given.yaml")
    assert done.exit_code == 0 and "\r" not in done.output, done.output
    (folder,) = (tmp_path / "work" / "reports").iterdir()
    frame = views.load(folder).frame()
    assert set(frame.M) == {16} and (folder / "mine.ipynb").exists()
    assert frame.groupby("contender").status.agg(list).to_dict() == {
        "builtin": ["ok", "ok"],
        "mine": ["ok", "ok"],
        "sloppy": ["wrong", "wrong"],
        "crashes": ["failed", "failed"],
        "control": ["ok"],
    }
    page = open_offline(folder / "report.html")
    assert page.get_by_text("Wrong results in 2 rows (sloppy)").count() == 1
    assert page.locator("#speedup .chart:has(.trace)").count() == 1


def test_your_study_runs_as_it_comes(tmp_path, device):
    done = papermill("your_study.ipynb", tmp_path, "-p", "device", device.type, "-p", "M", "64")
    assert done.returncode == 0, done.stderr
    report = views.load(tmp_path / "run")
    assert report["bandwidth"].parts and dict(report.frame()[["contender", "status"]].values) == {
        **dict.fromkeys(["builtin", "by_hand", "control"], "ok"),
        "forgets_the_weight": "wrong",
        "in_triton": "ok" if device.type == "cuda" else "skipped",
    }


def test_a_stored_run_replays(micro_run, tmp_path):
    done = papermill("micro.ipynb", tmp_path, "-p", "replay", micro_run / "run")
    assert done.returncode == 0, done.stderr
    assert store.read(tmp_path / "run") == store.read(micro_run / "run")


def test_compare_draws_two_stored_runs(micro_run, tmp_path, open_offline):
    command = [sys.executable, "-m", "papermill", ROOT / "notebooks" / "compare.ipynb"]
    command += [tmp_path / "out.ipynb", "-p", "out", tmp_path]
    command += ["-p", "before", micro_run / "run", "-p", "after", micro_run / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    page = open_offline(tmp_path / "report.html")
    assert page.locator(".finding").inner_text().startswith("No regression")
    assert page.locator(".chart:has(.trace)").count() == 1


def test_init_copies_the_notebooks_and_keeps_an_edited_one(tmp_path):
    folder = tmp_path / "new" / "study"
    assert narrowlab("init", folder).exit_code == 0
    assert {path.stem for path in folder.iterdir()} >= {"micro", "compare", "explore"}
    assert (folder / "ffn.ipynb").read_bytes() == (ROOT / "notebooks" / "ffn.ipynb").read_bytes()
    with contextlib.chdir(folder):
        assert store.reports_root() == folder / "reports"
        assert batch.find("micro") == folder / "micro.ipynb"
    (folder / "micro.ipynb").write_text("mine")
    assert "micro.ipynb, which differs" in narrowlab("init", folder).output
    assert (folder / "micro.ipynb").read_text() == "mine"


@pytest.mark.slow
def test_a_misspelt_parameter_stops_the_notebook_before_it_measures(tmp_path):
    done = papermill("micro.ipynb", tmp_path, "-p", "m", "4096")
    assert done.returncode == 1 and "did you mean 'M'" in done.stderr
    assert not (tmp_path / "run").exists()
    narrowlab("report", tmp_path / "out.ipynb")
    assert "INCOMPLETE" in (tmp_path / "out.html").read_text()


@pytest.mark.slow  # the model notebook runs such a cell too
def test_a_format_with_a_triton_kernel_travels_from_its_cell(tmp_path, device):
    pytest.importorskip("triton")
    arguments = "-p", "device", device.type, "-p", "cache", "warm"
    done = papermill(with_cell(TRITON_FORMAT, tmp_path), tmp_path, *arguments)
    assert done.returncode == 0, done.stderr
    assert {row.reason for row in store.read(tmp_path / "run").rows} == {None}


@pytest.mark.slow  # the released notebook runs the same cells
def test_vram_drift_through_the_command_line(tmp_path, open_offline):
    command = [sys.executable, "-m", "narrowlab.cli", "run", "vram_drift", "-p", "device", "cpu"]
    command += ["-p", "dtype", "fp32", "-p", "iterations", "1", "-p", "cache", "warm"]
    command += ["-p", "formats", "convrot8, convrotint4, w8a8fp8"]
    done = subprocess.run([*command, "-p", "out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "convrot8 drifts least" in done.stdout, done.stderr
    result = store.read(tmp_path)
    assert {row.status for row in result.rows} == {"ok"}
    drift = result.select("convrotint4", {"model": "stack"})
    (series,) = {tuple(row.series["drift_gaussian"]) for row in drift if row.series}
    assert len(series) == 3 and 0 < series[0] < series[1] < series[2]
    page = open_offline(tmp_path / "report.html")
    assert page.locator(".chart:has(.trace)").count() == 3
    assert page.locator("#memory").get_by_text("lower bound").count()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "mikro"], "did you mean 'micro'"),
        (["run", "micro", "-p", "M"], "expected -p NAME VALUE"),
        (["run", "attention", "-p", "sizes", "abc"], "error: sizes: 'abc' is not heads"),
        (["run", "micro", "-f", "nowhere.yaml"], "No such file"),
        (["run", "micro", "-f", ROOT / ".gitignore"], "must hold a line such as"),
        (["run", "your_study", "-p", "m", "1"], "did you mean 'M'"),
        (["run", "micro", "-p", "M", "0"], "M: 0 is too small"),
        (["run", "micro", "-p", "out", ROOT / "README.md"], "is a file"),
        (["report", "nowhere"], "no such file"),
        (["report", ROOT / "notebooks" / "micro.ipynb"], "has not been run"),
        (["init", ROOT / "README.md"], "is a file"),
        (["doctor", "--device", "tpu"], "did you mean 'cpu'"),
    ],
)
def test_the_command_line_reports_mistakes_in_one_line(arguments, message):
    done = narrowlab(*arguments)
    assert done.exit_code == 2 and message in done.output and done.output.count("\n") == 1


def test_doctor_says_what_works_and_why_not(device):
    lines = narrowlab("doctor", "--device", device.type).output
    assert re.search(r"convrot8 +works", lines) and re.search(r"FP8 type +works", lines)
    verdict = "works" if device.type == "cuda" else "no: it needs an NVIDIA GPU"
    assert re.search(f"int8 GEMM, triton +{verdict}", lines)
    assert re.search("packed GEMM, few tokens, triton_tma +(works|no: )", lines)


@pytest.mark.slow  # the released notebook runs the same cells
def test_ffn_runs_and_says_why_the_kernels_do_not(tmp_path, open_offline):
    done = papermill("ffn.ipynb", tmp_path, "-p", "device", "cpu", "-p", "cache", "warm")
    assert done.returncode == 0, done.stderr
    result = store.read(tmp_path / "run")
    assert [row.metrics["cosine"] > 0.9999 for row in result.select("auto")] == [True] * 6
    assert {row.status for row in result.rows} == {"ok", "skipped"}
    page = open_offline(tmp_path / "run" / "report.html")
    assert page.locator("#speedup .chart:has(.trace)").count() == 1
    assert page.locator("#skipped").get_by_text("needs an NVIDIA GPU").count() == 4


@pytest.mark.slow
def test_images_draws_with_real_weights_and_names_its_perceptual_distance(tmp_path, open_offline):
    from huggingface_hub import snapshot_download

    from narrowlab.bench.images import DINOV2
    from narrowlab.bench.pipelines.parameters import DDPM
    from narrowlab.bench.pipelines.source import Source

    Source(DDPM, None).fetch()
    snapshot_download(DINOV2, allow_patterns=["config.json", "*.safetensors"])
    no_alexnet = os.environ | {"HF_HUB_OFFLINE": "1", "TORCH_HOME": str(tmp_path)}
    arguments = "-p", "device", "cpu", "-p", "formats", "convrot8", "-p", "steps", "2"
    done = papermill("images.ipynb", tmp_path, *arguments, "-p", "iterations", "1", env=no_alexnet)
    assert done.returncode == 0, done.stderr
    result = store.read(tmp_path / "run")
    assert {row.status for row in result.rows} == {"ok"}
    (ours,), (other,) = (
        result.select(name, mode={"pass": "quality"}) for name in ("convrot8", "other seed")
    )
    assert result.metric("converted_share", "convrot8") > 0.99
    assert "decoded on each call" in ours.impl
    assert ours.metrics["psnr_db"] > 30 > other.metrics["psnr_db"]
    assert 0 < 2 * ours.metrics["dinov2"] < other.metrics["dinov2"]
    assert ours.metrics["lpips"] is None
    assert narrowlab("report", tmp_path / "out.ipynb").exit_code == 0
    page = open_offline(tmp_path / "out.html")
    assert page.get_by_role("cell", name="AlexNet is not cached").count() == 2
    page.wait_for_function("document.querySelector('canvas.difference').width === 64")
