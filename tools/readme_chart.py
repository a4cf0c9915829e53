"""Redraw the README's chart from a typical run of the micro study. Needs Chromium."""

import shutil
import tempfile
from pathlib import Path

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

from narrowlab.results import store
from narrowlab.views.report import draw

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    result = store.read(ROOT / "reports" / "reference" / "micro_zimage")
    # One bar a format: torchao needs the compiler to be fast, and ours are the same either way.
    result.rows = [
        row
        for row in result.rows
        if (row.mode["pass"], row.mode["clock"]) == ("inference", "device")
        and row.mode["compiled"] == (row.impl or "").startswith("torchao")
    ]
    report = draw(result)
    figure = report["speedup"].parts[0]
    assert isinstance(figure, go.Figure)
    subtitle = f"{result.environment['device']}, whole layer, device time, cold cache"
    figure.update_layout(title_subtitle_text=subtitle, height=230)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        report.save(page_path := Path(scratch) / "report.html")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 700}, device_scale_factor=2)
        page.goto(page_path.as_uri())
        page.locator("#speedup .plot").screenshot(path=ROOT / "docs" / "micro.png")


if __name__ == "__main__":
    main()
