"""What the stored runs say to someone who is sent their reports."""

import json
import re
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


@pytest.mark.parametrize(
    "path", sorted(REFERENCE.glob("*/result.json")), ids=lambda path: path.parent.name
)
def test_a_headline_names_its_hardware_clock_error_and_memory(path):
    page = report(path.parent.name)
    assert page.result.environment["device"] in page.finding
    assert any(clock in page.finding for clock in views.CLOCKS.values())
    assert re.search(r"% (\w+ )?(error|drift)|error is up to \d|\d dB|KL of", page.finding)
    assert re.search(r"\d [MG]B|\d bits|of the memory", page.finding)


def test_headlines_give_the_errors_that_their_rows_hold():
    weight_error = report("codebook").result.metric("weight_error", "codebook4")
    assert weight_error == pytest.approx(0.0976, abs=1e-3)
    assert f"{views.percent(weight_error)} weight error" in report("codebook").finding
    worst = report("adaln").select(contender="fused", producer="adaln_nvfp4").error.max()
    assert 0.09 < worst < 0.1 and "% in NVFP4" in report("adaln").finding
    (step,) = report("images_zimage").timed(contender="convrot8 fused + 8-bit attention").error
    assert f"at {views.percent(step)} error in a step" in report("images_zimage").finding


def test_a_run_of_the_first_release_says_which_of_its_errors_are_too_low():
    released = views.load(ROOT / "tests" / "released" / "results" / "images_zimage")
    assert any("each fused block" in one for one in released.warnings)
    assert not any(report(name).result.hidden_error for name in ("images", "images_zimage", "ffn"))


def test_the_stored_blocks_have_their_true_error():
    blocks = report("ffn").timed(contender="auto", op="swiglu", bits=4)
    assert len(blocks) and blocks.error.between(0.13, 0.16).all()


def test_the_stack_is_given_a_format_that_is_both_fast_and_close():
    assert re.search(
        r"use convrot(int)?8: 1\.\d\d× bf16, \d\.\d+% drift", report("vram_drift").finding
    )


def test_a_study_that_counts_no_arithmetic_shows_no_rate():
    (table,) = report("adaln")["timings"].parts
    at = [column.title for column in table.columns].index("TFLOP/s")
    assert "0" not in {row[at].text for row in table.cells}
