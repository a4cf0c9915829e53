import re
from importlib import import_module

import pytest

from narrowlab import bench
from narrowlab.formats.registry import BY_NAME
from narrowlab.studies import micro
from narrowlab.views.report import STUDIES
from support import ROOT

DOCS = ROOT / "docs"


def run_examples(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S):
        exec(block, names)
    return names


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = run_examples("../README.md")["model"]
    assert model[0].format.name == "convrot8"
    assert (tmp_path / "model.safetensors").exists()


def test_the_guide_to_producers_runs():
    assert run_examples("producers.md")["keys"].shape == (2, 64, 256)


def test_the_guide_to_attention_runs():
    assert run_examples("attention.md")["y"].shape == (1, 8, 300, 128)


def test_the_guide_to_a_format_of_your_own_runs():
    names = run_examples("extending.md")
    assert names["y"].shape == (4, 64)
    assert micro.Parameters.from_notebook(names).stored()["formats"] == ["convrot8", "my_int6"]


def test_the_guide_to_a_study_of_your_own_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWLAB_REPORTS", str(tmp_path))
    run = bench.Study.run
    quick = {"isolate": False, "iterations": 1, "cache": "warm", "M": 4}
    monkeypatch.setattr(bench.Study, "run", lambda *given, **named: run(*given, **named | quick))
    names = run_examples("studies.md")
    assert names["report"]["mine"].parts
    assert list(names["formats_report"].frame().status).count("ok") >= 3


def test_every_parameter_and_format_is_documented():
    text = "".join(page.read_text() for page in DOCS.glob("*.md"))
    studies = [import_module(f"narrowlab.studies.{name}") for name in STUDIES]
    names = [name for study in studies for name in study.Parameters.model_fields]
    names += [name for name in BY_NAME if not re.fullmatch("convrotint[3-6]|codebook[2-7]", name)]
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
