"""What the stored runs say to someone who is sent their reports."""

import json
from functools import cache

import pytest

from narrowlab import views
from support import ROOT

REFERENCE = ROOT / "reports" / "reference"


@cache
def report(name):
    return views.load(REFERENCE / name)


def test_a_recipe_is_compared_with_the_best_format_of_about_its_size():
    judged = report("model").select(pass_="quality").set_index("contender")
    uniform = judged[~judged.index.str.startswith("recipe") & (judged.bits_per_weight < 4.6)]
    (rival,) = uniform.nsmallest(1, "kl_nats").itertuples()
    expected = f"against {rival.kl_nats:.3g} for {rival.Index} at {rival.bits_per_weight:.2f} bits."
    assert f"{judged.kl_nats['recipe 4.5 bits']:.3g} in " in report("model").finding
    assert expected in report("model").finding


def test_a_recipe_downloads_with_the_line_that_applies_it(tmp_path, open_offline):
    report("model").save(tmp_path / "sent.html")
    recipes = open_offline(tmp_path / "sent.html").locator("#recipes")
    assert (
        recipes.locator("code").first.inner_text() == 'nl.quantize(model, "recipe-4.5-bits.json")'
    )
    with recipes.page.expect_download() as download:
        recipes.get_by_role("link", name="recipe-4.5-bits.json").click()
    stored = REFERENCE / "model" / download.value.suggested_filename
    assert json.loads(download.value.path().read_text()) == json.loads(stored.read_text())


def test_all_views_of_a_heatmap_share_one_scale():
    figure = report("model")["sensitivity"].parts[0]
    shades = [one for trace in figure.data for one in trace.z]
    assert len(figure.data) > 1 and {trace.coloraxis for trace in figure.data} == {"coloraxis"}
    scale = figure.layout.coloraxis
    assert (scale.cmin, scale.cmax) == pytest.approx((min(shades), max(shades)), abs=1e-3)
