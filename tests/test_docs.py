import re

import pytest

from narrowlab.formats.registry import BY_NAME
from narrowlab.studies import ffn, micro, vram_drift
from support import ROOT

DOCS = ROOT / "docs"


def test_the_guide_to_a_format_of_your_own_runs():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S):
        exec(block, names)
    assert names["y"].shape == (4, 64)
    assert micro.Parameters.from_notebook(names).stored()["formats"] == ["convrot8", "my_int6"]


def test_every_parameter_and_format_is_documented():
    text = (DOCS / "notebooks.md").read_text() + (DOCS / "formats.md").read_text()
    names = [name for study in (ffn, micro, vram_drift) for name in study.Parameters.model_fields]
    names += [name for name in BY_NAME if not re.fullmatch("convrotint[3-6]", name)]
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
