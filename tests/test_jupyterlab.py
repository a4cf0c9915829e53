"""The notebooks in a real JupyterLab, which listens on loopback alone."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkout's notebooks/, with reports/ outside it."""
    folder = tmp_path_factory.mktemp("lab")
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    (folder / store.WORKSPACE_MARK).touch()
    return folder


@pytest.fixture(scope="module")
def lab(folder):
    """The address of a server that is started as `make lab` does, with settings of its own."""
    recipe = (ROOT / "Makefile").read_text()
    names = "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"
    env = os.environ | {name: str(folder / name) for name in names}
    env |= {"JUPYTER_TOKEN": (token := secrets.token_hex()), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "jupyterlab"]
    command += [f"--{name}={value}" for name, value in SETTINGS.items()]
    command += re.search(r"jupyter lab (.*) \$\(LAB_FLAGS", recipe)[1].split()
    with subprocess.Popen(command, cwd=folder, env=env) as server:
        try:
            runtime, deadline = folder / "JUPYTER_RUNTIME_DIR", time.monotonic() + PATIENCE_S
            while not any(runtime.glob("*-open.html")):  # written after the file that is read
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/{{}}?token={token}"
        finally:
            server.terminate()


def opened(browser, address):
    page = browser.new_page(viewport={"width": 1400, "height": 2000})
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(address)
    return page


def test_a_new_user_starts_edits_runs_interrupts_and_opens_the_report(lab, folder, browser):
    path = folder / "notebooks" / "micro.ipynb"
    notebook = nbformat.read(path, 4)
    quick = 'shapes = "256x64"\nformats = "convrot8"\ntrain = False\ncache = "warm"\nout = None\n'
    quick += "isolate = False\n"
    (at_run,) = [at for at, cell in enumerate(notebook.cells) if "from_notebook" in cell.source]
    notebook.cells[2].source = quick + "M = 1\niterations = 3"
    del notebook.cells[at_run + 1 :]
    for cell in notebook.cells[4:at_run]:  # so that the cells in use fit in the window
        cell.metadata["jupyter"] = {"source_hidden": cell.cell_type == "code"}
    nbformat.write(notebook, path)

    page = opened(browser, lab.format(""))
    page.get_by_role("heading", name="Start here").first.wait_for()
    page.get_by_role("link", name="micro", exact=True).first.click()
    cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")
    parameters, run = cells.first, cells.last
    parameters.get_by_text("256x64").wait_for()
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    run.locator(".finding").wait_for()

    def run_with(lines):
        parameters.locator(".cm-content").fill(quick + lines)
        for cell in (parameters, run):
            cell.locator(".cm-content").press("Control+Enter")

    run_with("m = 512")
    run.get_by_text("there is no parameter 'm'; did you mean 'M'?").wait_for()
    run_with("M = 2\niterations = 100_000")
    run.get_by_text(re.compile("timing .*, 2×256→64")).wait_for()
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_text("Interrupt Kernel", exact=True).click()
    run.get_by_text(re.compile("run it again with resume = '.*micro-")).wait_for()
    assert "Traceback" not in run.inner_text()
    run_with("M = 7\niterations = 3")
    run.locator(".finding").wait_for()
    with page.expect_popup() as popup:
        run.get_by_role("button", name="Open the report").click()
    popup.value.locator("#speedup .chart .trace").first.wait_for()
    assert set(popup.value.locator("#timings td:nth-child(2)").all_inner_texts()) == {"7×256→64"}
    assert len(list((folder / "reports").iterdir())) == 3
    page.close()


def test_moving_a_control_changes_the_figure(lab, browser):
    page = opened(browser, lab.format("lab/workspaces/own/tree/notebooks/explore.ipynb"))
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()

    page.get_by_text("| Busy").wait_for()
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-WindowedPanel-outer").evaluate("one => one.scrollTo(0, 1800)")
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
    with pytest.raises(ParameterError, match="resume: this notebook has no use for it"):
        explore.Parameters.resolve(resume="somewhere")


def test_a_librarys_error_on_outliers_is_measured_and_not_called_wrong():
    parameters = explore.Parameters.resolve(device="cpu", cache="warm", formats="int8")
    result = explore.measure(parameters, (64, 1024, 256), "int8", 30).result
    assert result.metric("rel_error", "int8") > 3 * result.metric("kernel_error", "int8") > 0


def test_each_measurement_has_its_own_date(monkeypatch):
    explorer = Explorer(explore.Parameters.resolve(device="cpu", cache="warm"))
    monkeypatch.setattr("narrowlab.bench.runner.now", lambda: "a day later")
    explorer.outliers.value = 0
    assert explorer.report.result.environment["date"] == "a day later"


def test_a_kept_position_is_a_run_that_replays(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    kept = Explorer(explore.Parameters.resolve(device="cpu", cache="warm", out=first)).keep()
    again = Explorer(explore.Parameters.resolve(replay=first, out=second)).keep()
    assert store.read(first) == store.read(second) == kept.result
    assert again.finding == kept.finding and again["distribution"].parts
    assert again.path == second / "report.html" and again.path.exists()
