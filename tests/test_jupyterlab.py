"""explore.ipynb in a real JupyterLab, which listens on loopback alone."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest

from narrowlab.bench.parameters import ParameterError
from narrowlab.results import store
from narrowlab.studies import explore
from narrowlab.widgets.explore import Explorer
from support import ROOT, RowInt8, papermill

pytestmark = pytest.mark.xdist_group("jupyterlab")

PATIENCE_S = 240
SETTINGS = {
    "ServerApp.ip": "127.0.0.1",
    "ServerApp.port": 0,
    "ServerApp.allow_root": True,
    "ServerApp.open_browser": False,
    # These three would reach for the network.
    "LabApp.news_url": None,
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "LabApp.extension_manager": "readonly",
}
BARS = "document.querySelector('.widget-output .js-plotly-plot .barlayer')?.innerHTML"


@pytest.fixture
def lab(tmp_path):
    """The address of explore.ipynb on a server with settings and files of its own."""
    shutil.copy(ROOT / "notebooks" / "explore.ipynb", tmp_path)
    names = "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"
    env = os.environ | {name: str(tmp_path / name) for name in names}
    env |= {"JUPYTER_TOKEN": (token := secrets.token_hex()), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "jupyterlab"]
    command += [f"--{name}={value}" for name, value in SETTINGS.items()]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as server:
        try:
            runtime, deadline = tmp_path / "JUPYTER_RUNTIME_DIR", time.monotonic() + PATIENCE_S
            while not any(runtime.glob("*-open.html")):  # written after the file that is read
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


def test_moving_a_control_changes_the_figure(lab, browser):
    page = browser.new_page(viewport={"width": 1400, "height": 2000})
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(lab)
    page.get_by_text("| Idle").wait_for()
    # All but the last cell, which would leave a report in the checkout.
    page.get_by_role("heading", name="Keep what you see").first.click()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Run All Above Selected Cell").click()

    finding = page.locator(".widget-output .finding")
    finding.filter(has_text="with outliers of 30×, convrot8 has").wait_for()
    before = page.wait_for_function(BARS).json_value()
    slider = page.locator(".widget-slider .noUi-base")
    slider.click(position={"x": 1, "y": 1})
    finding.filter(has_text="with no outliers, convrot8 has").wait_for()
    page.locator(".widget-output .gtitle", has_text="with no outliers").wait_for()
    assert page.wait_for_function(BARS).json_value() != before

    page.get_by_label("Format", exact=True).select_option("w4a4")
    finding.filter(has_text="with no outliers, w4a4 has").wait_for()
    page.close()


@pytest.mark.slow
def test_under_papermill_it_reports_the_first_position(tmp_path, open_offline):
    done = papermill("explore.ipynb", tmp_path, "-p", "device", "cpu", "-p", "outliers", "50")
    assert done.returncode == 0, done.stderr
    page = open_offline(tmp_path / "run" / "report.html")
    assert "outliers of 50×, convrot8 has" in page.locator(".finding").inner_text()
    assert page.locator(".chart:has(.trace)").count() == 1


def test_rotation_undoes_what_outliers_cost():
    formats = ["convrot8", RowInt8(), "fp8"]
    parameters = explore.Parameters.resolve(
        device="cpu", cache="warm", dtype="fp32", formats=formats
    )

    def measure(name, outliers=30):
        return explore.measure(parameters, parameters.problems[0], name, outliers)

    def gain(outliers):
        result = measure("convrot8", outliers).result
        rotated, plain = (result.metric("rel_error", name) for name in result.contenders[1:])
        return plain / rotated

    assert gain(0) == pytest.approx(1, abs=0.1) and gain(30) > 2
    assert measure("mine").result.contenders == ["fp32", "mine"]
    assert measure("fp8").finding.endswith("fp8 was not measured.")
    with pytest.raises(ParameterError, match="resume: explore measures one layer"):
        explore.Parameters.resolve(resume="somewhere")


def test_a_kept_position_is_a_run_that_replays(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    kept = Explorer(explore.Parameters.resolve(device="cpu", cache="warm", out=first)).keep()
    again = Explorer(explore.Parameters.resolve(replay=first, out=second)).keep()
    assert store.read(first) == store.read(second) == kept.result
    assert again.finding == kept.finding and again["distribution"].parts
    assert again.path == second / "report.html" and again.path.exists()
