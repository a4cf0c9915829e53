"""Every kind of page on a phone and a desktop, in the light, in the dark and on paper."""

import pytest

from narrowlab import views
from narrowlab.results import comparison, store
from narrowlab.views import compare
from narrowlab.views.index import write_index
from narrowlab.views.report import STUDIES, draw
from results_support import synthetic
from support import ROOT

REFERENCE = ROOT / "reports" / "reference"
PRINTED = 700
DRAWN = """width => [...document.querySelectorAll('.chart')].every(
    one => one.layout.width === (width || one.parentElement.clientWidth))"""
# Of the page's own text and of the charts' labels; a table scrolls inside its box.
OUTSIDE = """([selector, right]) => [...document.querySelectorAll(selector)].filter(one => {
    const box = one.getBoundingClientRect();
    return box.width && (box.left < -1 || box.right > right + 1);
}).map(one => one.textContent.slice(0, 40))"""
LABELS = "h1, h2, .finding, .note, figcaption > *, dd, .scroll, .ytick, .legendtext, .colorbar text"
BRIGHTNESS = """([selector, property]) => [...document.querySelectorAll(selector)]
    .map(one => getComputedStyle(one)[property].match(/\\d+/g).slice(0, 3))
    .map(channels => channels.reduce((a, b) => +a + +b) / 765)"""


def saved(kind, folder):
    if kind == "index":
        store.write(store.read(REFERENCE / "micro_rows"), folder / "run")
        return write_index(folder)
    if kind == "comparison":
        page = compare.draw(comparison.of_runs(REFERENCE / "micro", REFERENCE / "micro_widths"))
    else:
        page = views.load(REFERENCE / kind)
    page.save(folder / "page.html")
    return page.path


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * (kind not in ("comparison", "index")))
        for kind in (*STUDIES, "decode", "attention", "comparison", "index")
    ],
)
def test_a_page_fits_and_can_be_read(kind, tmp_path, open_offline):
    page = open_offline(saved(kind, tmp_path))
    for width, scheme in [(1440, "light"), (1440, "dark"), (390, "dark"), (390, "light")]:
        page.set_viewport_size({"width": width, "height": 844})
        page.emulate_media(color_scheme=scheme)
        page.evaluate("new Promise(requestAnimationFrame)")
        page.wait_for_function(DRAWN, arg=0)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(OUTSIDE, [LABELS, width]) == []
        (paper,) = page.evaluate(BRIGHTNESS, ["body", "backgroundColor"])
        inks = page.evaluate(BRIGHTNESS, [".finding, td", "color"])
        inks += page.evaluate(BRIGHTNESS, [".xtick text, .ytick text", "fill"])
        assert (paper < 0.2) == (scheme == "dark") and min(abs(one - paper) for one in inks) > 0.6

    page.set_viewport_size({"width": PRINTED, "height": 1000})
    page.emulate_media(media="print", color_scheme="dark")
    page.wait_for_function(DRAWN, arg=PRINTED)
    assert page.evaluate(OUTSIDE, [f"{LABELS}, th, td", PRINTED]) == []
    assert max(page.evaluate(BRIGHTNESS, [".finding, td", "color"])) < 0.3
    cut = "boxes => boxes.filter(one => one.scrollHeight > one.clientHeight + 1).length"
    assert page.locator(".scroll").evaluate_all(cut) == 0


@pytest.fixture
def page(tmp_path, open_offline):
    result = synthetic()
    wall = {"mode": result.rows[0].mode | {"clock": "wall"}}
    result.rows += [row.model_copy(update=wall) for row in result.rows]
    draw(result).save(tmp_path / "report.html")
    return open_offline(tmp_path / "report.html")


def test_another_view_forgets_the_zoom(page):
    chart = page.locator("#speedup .chart")
    whole = chart.evaluate("one => [...one.layout.xaxis.range]")
    chart.evaluate("one => Plotly.relayout(one, {'xaxis.range': [0.5, 0.6]})")
    page.locator("#speedup").get_by_label("View").select_option(index=1)
    assert chart.evaluate("one => one.layout.xaxis.range") == pytest.approx(whole)


def test_a_menu_in_a_notebook_forgets_it_too():
    figure = views.load(REFERENCE / "micro_zimage")["speedup"].parts[0]
    (menu,) = figure.layout.updatemenus
    assert {button.args[1]["xaxis.autorange"] for button in menu.buttons} == {True}


def test_on_a_phone_the_first_column_stays_and_the_toolbar_covers_nothing(page):
    for width in (1440, 390):
        page.set_viewport_size({"width": width, "height": 844})
        page.wait_for_function(DRAWN, arg=0)
        toolbar, plot, legend = (
            page.locator(f"#shapes {part}").bounding_box()
            for part in (".modebar", ".nsewdrag", ".legend")
        )
        assert toolbar["y"] + toolbar["height"] <= plot["y"] + 1 < legend["y"]
    box = page.locator("#timings .scroll")
    assert box.evaluate("one => (one.scrollLeft = 200, one.scrollLeft)") == 200
    assert box.locator("td").first.bounding_box()["x"] == box.bounding_box()["x"]
