import csv
import subprocess
import sys

import pytest

from narrowlab.results import store
from narrowlab.views.palette import COLOURS, colour
from narrowlab.views.report import draw
from results_support import CONTENDERS, synthetic
from support import NAMES, ROOT, with_slow

REFERENCES = sorted((ROOT / "reports" / "reference").glob("*/result.json"))
RELEASED = sorted((ROOT / "tests" / "released").glob("results/*/result.json"))
HOSTILE = ["</script><img src=//example.invalid/x onerror=alert(1)>", "=1+1|x", "<b>%{x}</b>"]


def test_the_finding_says_what_won_by_how_much_and_at_what_error():
    assert draw(synthetic()).finding == (
        "In device time, fp8 is fastest at M = 1 to 2: 2.00× bf16 at 3.7% output error. Of those "
        "that beat bf16, convrot8 is the most accurate: 1.25× bf16 at 1.2% output error."
    )


@pytest.mark.parametrize(
    ("contenders", "phrase"),
    [
        ({"bf16": (100, 0), "a": (200, 0.1)}, "nothing clearly beats bf16"),
        ({"bf16": (100, 0), "a": (50, 0.1), "b": (50, 0.1)}, "ties with"),
        ({"bf16": (100, 0)}, "Nothing was measured"),
        ({"a": (100, 0)}, "Nothing was measured"),
    ],
)
def test_the_finding_claims_no_more_than_the_rows_show(contenders, phrase):
    assert phrase in draw(synthetic(contenders)).finding


def test_the_finding_does_not_average_over_cases_whose_winners_differ():
    result = synthetic({"bf16": (100, 0), "fp8": (50, 0.037)})
    slow = result.select("fp8", {"M": 1})[0]
    slow.samples_us, slow.metrics["median_us"] = [4 * one for one in slow.samples_us], 200
    assert draw(result).finding == (
        "In device time, the fastest depends on the case. It is bf16 itself at M = 1; "
        "fp8 at M = 2 (2.00× bf16, 3.7% output error)."
    )


def is_second_of_its_study(path):
    name = path.parent.name
    return "_" in name or any(x.parent.name == name for x in RELEASED)


@pytest.mark.parametrize(
    "path", with_slow(REFERENCES, is_second_of_its_study), ids=lambda path: path.parent.name
)
def test_a_run_cut_short_anywhere_still_draws_and_says_so(path):
    result = store.read(path)
    for count in (0, 1, len(result.rows) // 3, len(result.rows) - 30):
        part = result.model_copy(update={"rows": result.rows[:count], "complete": False})
        assert draw(part).warnings[0].startswith("INCOMPLETE")


@pytest.mark.parametrize("name", ["ffn", "decode"])
def test_a_stopped_run_of_ours_has_its_notebooks_figures(name):
    whole = draw(stored := store.read(ROOT / "reports" / "reference" / name))
    stopped = stored.model_copy(update={"complete": False, "finding": None, "sections": {}})
    assert draw(stopped).finding == whole.finding
    assert draw(stopped.model_copy(update={"question": "Mine?"})).finding != whole.finding


def test_every_format_of_ours_has_a_colour_of_its_own():
    assert len({COLOURS[name] for name in NAMES}) == len(NAMES)
    assert colour("mine") != colour("yours")


def test_drawing_does_not_import_torch(tmp_path):
    store.write(synthetic(), tmp_path)
    script = "import sys, narrowlab.cli as c; c.app(['report', sys.argv[1]], standalone_mode=False)"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules", tmp_path], check=True
    )
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    "path",
    with_slow(REFERENCES, lambda path: path.parent.name not in ("micro", "images")) + RELEASED,
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
def test_reference_runs_draw_offline(path, tmp_path, open_offline):
    report = draw(store.read(path))
    report.save(tmp_path / "report.html")
    page = open_offline(report.path)
    assert report.result.complete and not any("INCOMPLETE" in one for one in report.warnings)
    assert 0 < page.locator(".chart").count() == page.locator(".chart:has(.trace, .hm)").count()
    assert page.locator(".chart, narrowlab-wipe").first.bounding_box()["y"] < 300


def test_text_stays_text_in_the_page_and_in_the_csv(tmp_path, open_offline):
    report = draw(synthetic(CONTENDERS | dict.fromkeys(HOSTILE, (10, 0.5))))
    report.save(tmp_path / "report.html")
    page = open_offline(report.path)
    assert page.locator(".chart.js-plotly-plot").count() == 3 and not page.locator("img").count()
    assert set(HOSTILE) <= set(page.locator("#speedup .ytick").all_text_contents())
    assert set(HOSTILE) <= set(page.locator("#timings td").all_text_contents())
    with page.expect_download() as download:
        page.locator("#timings").get_by_text("CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert {"'=1+1|x", HOSTILE[0]} <= {row["Contender"] for row in rows}
    assert float(rows[1]["vs bf16"]) == pytest.approx(1.25, rel=0.01)
    assert r"| =1+1\|x |" in report["timings"].parts[0].markdown()


def test_tables_sort_by_value(tmp_path, open_offline):
    draw(synthetic()).save(tmp_path / "report.html")
    timings = open_offline(tmp_path / "report.html").locator("#timings")
    for descending in (False, True):
        timings.get_by_role("button", name="Median µs").click()
        shown = [float(text) for text in timings.locator("td:nth-child(4)").all_text_contents()]
        assert len(shown) == 8 and shown == sorted(shown, reverse=descending)
