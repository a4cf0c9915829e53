import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from narrowlab.cli import app
from narrowlab.results import store
from narrowlab.results.comparison import compare, of_runs
from narrowlab.views.compare import as_text, draw
from results_support import CONTENDERS, synthetic
from support import ROOT

MICRO = ROOT / "reports" / "reference" / "micro"


def redrawn(result, seed, slower=None):
    """Every row's samples drawn anew from its own, and those of `slower` made 10% longer."""
    generator, result = np.random.default_rng(seed), result.model_copy(deep=True)
    for row in result.rows:
        draw = generator.choice(row.samples_us or [0], len(row.samples_us))
        row.samples_us = list(draw * (1.1 if row.contender == slower else 1))
    return result


def is_steady(row):
    """Only samples that spread less than the threshold are sure to settle a verdict."""
    low, high = np.percentile(row.samples_us or [np.nan], [10, 90])
    return high < 1.04 * low


def keys(compared, *verdicts):
    return {change.row.key for change in compared.having(*verdicts)}


def test_a_planted_slowdown_is_found_in_stored_samples():
    stored = store.read(MICRO)
    before, after = redrawn(stored, 0), redrawn(stored, 1, slower="convrot8")
    planted = stored.select("convrot8")
    steady = {row.key for row in planted if is_steady(row)}
    worse, better = compare(before, after), compare(after, before)
    assert set() < steady <= keys(worse, "slower") <= {row.key for row in planted}
    assert keys(better, "faster") == keys(worse, "slower")
    assert worse.regressed and not better.regressed


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_two_draws_from_the_same_samples_are_the_same(seed):
    stored = store.read(MICRO)
    compared = compare(redrawn(stored, seed), redrawn(stored, seed + 1))
    assert set() < {row.key for row in stored.rows if is_steady(row)} <= keys(compared, "same")
    assert not keys(compared, "slower", "faster") and not compared.regressed


@pytest.mark.parametrize(
    ("earlier", "later", "verdict", "regressed"),
    [
        ({}, {"samples_us": [60, 100, 180] * 3}, "inconclusive", False),
        ({}, {"samples_us": [200, 200]}, "inconclusive", False),
        ({}, {"samples_us": [0, 0, 0]}, "inconclusive", False),
        ({"samples_us": []}, {"samples_us": []}, "untimed", False),
        *(({}, {"status": status}, "broken", True) for status in ("failed", "wrong", "skipped")),
        ({"status": "skipped"}, {"status": "failed"}, "broken", True),
        ({"status": "failed"}, {}, "repaired", False),
        ({}, {"contender": "other"}, "missing", False),
    ],
)
def test_rows_that_cannot_be_judged_by_their_times(earlier, later, verdict, regressed):
    before, after = synthetic(), synthetic()
    before.rows[0] = before.rows[0].model_copy(update=earlier)
    after.rows[0] = after.rows[0].model_copy(update=later)
    compared = compare(before, after)
    assert (compared.changes[0].verdict, compared.regressed) == (verdict, regressed)


@pytest.mark.parametrize(
    ("metric", "earlier", "later", "verdict"),
    [
        ("rel_error", 0.012, 0.036, "less accurate"),
        ("rel_error", 0.012, 0.0122, "same"),
        ("rel_error", 0.036, 0.012, "better"),
        ("rel_error", 0, 1e-7, "same"),
        ("gradient_error", 0.01, 0.02, "less accurate"),
        ("kl_nats", 0.00005, 0.04, "less accurate"),
        ("psnr_db", 34.8, 33, "less accurate"),
        ("psnr_db", 33, 34.8, "better"),
        ("ssim", 0.992, 0.98, "less accurate"),
        ("resident_bytes", 24576, 49152, "larger"),
        ("peak_bytes", 1e9, 1.2e9, "larger"),
        ("peak_bytes", 512, 1024, "same"),
    ],
)
def test_error_quality_and_memory_are_judged(metric, earlier, later, verdict):
    before, after = synthetic(), synthetic()
    before.rows[1].metrics[metric], after.rows[1].metrics[metric] = earlier, later
    compared = compare(before, after)
    assert compared.changes[1].verdict == verdict
    assert compared.regressed == (verdict in ("less accurate", "larger"))
    assert bool(draw(compared)["costs"].parts) == (verdict != "same")


@pytest.mark.parametrize(("slowed", "verdict"), [(1.119, "drifted"), (1.3, "slower")])
def test_a_slowdown_is_judged_beside_the_baselines_own(slowed, verdict):
    after = synthetic(CONTENDERS | {"bf16": (107, 0), "convrot8": (80 * slowed, 0.012)})
    compared = compare(synthetic(), after)
    assert [one.verdict for one in compared.changes[:2]] == ["drifted", verdict]
    assert compared.regressed == (verdict == "slower")
    assert "bf16 itself takes up to 7.0% more time" in as_text(compared)
    assert ("30.0% more time, while bf16 takes 7.0% more" in as_text(compared)) == (slowed == 1.3)


def test_a_baseline_that_halves_its_speed_excuses_nothing():
    halved = {name: (2 * time, error) for name, (time, error) in CONTENDERS.items()}
    assert len(compare(synthetic(), synthetic(halved)).having("slower")) == 8


def test_missing_rows_and_swapped_runs_are_said_loudly():
    before, after = synthetic(), synthetic()
    before.environment["date"], after.environment["date"] = "2026-02-01", "2026-01-01"
    after.rows = after.rows[:2]
    page = draw(compare(before, after))
    missing, swapped = page.warnings
    assert missing.startswith("MISSING: the later run lacks 6 of the earlier one's 8 measured rows")
    assert swapped.startswith("The later run is the older one")
    assert "2 rows compared: 2 same. Not compared, being in one run only: 6." in page.finding


def test_runs_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for name in ("exp1", "exp2"):
        store.write(synthetic(), tmp_path / name / "final")
    page = draw(of_runs(tmp_path / "exp1" / "final", tmp_path / "exp2" / "final"))
    assert "from exp1/final to exp2/final." in page.finding and str(tmp_path) not in page.context


@pytest.fixture
def runs(tmp_path, monkeypatch):
    slow = synthetic(CONTENDERS | {"convrot8": (88, 0.012)})
    slow.environment = {"versions": {"torch": "9"}}
    changed = {"cut": {"complete": False}, "ffn": {"study": "ffn"}, "empty": {"rows": []}}
    results = {name: synthetic().model_copy(update=update) for name, update in changed.items()}
    results["coarse"] = synthetic(CONTENDERS | {"convrot8": (80, 0.036)})
    for name, result in (results | {"old": synthetic(), "slow": slow}).items():
        store.write(result, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("old old/result.json", 0, "No regression beyond 5% was found from old to old. 8 rows"),
        ("old slow", 1, "takes 10.0% more time. 8 rows compared: 2 slower, 6 same."),
        ("old coarse", 1, "has rel_error 3.6% where it had 1.2%"),
        ("slow old", 0, "differs       torch: 9 → unset"),
        ("old slow --threshold 15%", 0, "8 same"),
        ("old cut", 1, "The later run stopped early"),
        ("old slow --threshold 5", 2, "such as 5% or 0.05"),
        ("old ffn", 2, "cannot compare a run of micro with one of ffn"),
        ("old empty", 2, "share no measured case"),
        ("old nowhere", 2, "no such file"),
        ("old slow --out old/result.json", 2, "must name an .html file"),
        ("old slow --out old/report.html", 2, "a run's own report"),
    ],
)
def test_the_exit_status_can_fail_a_job(runs, arguments, code, message):
    done = CliRunner().invoke(app, ["compare", *arguments.split()])
    assert done.exit_code == code and message in done.output


def test_comparing_needs_no_torch_and_its_page_no_network(runs, tmp_path, open_offline):
    script = (
        "import sys; sys.modules['torch'] = None; "
        "import narrowlab.studies.compare; from narrowlab.cli import app; app()"
    )
    command = [sys.executable, "-c", script, "compare", "old", "slow", "--out", "page.html"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    page = open_offline(tmp_path / "page.html")
    assert page.locator("#changes .scatterlayer .point").count() == 8
    assert page.locator("#rows tbody td").nth(1).inner_text() == "slower"
    assert page.locator("#differences").get_by_text("torch").count()
