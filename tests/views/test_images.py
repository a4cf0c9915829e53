"""The stored image runs, and their slider in a browser with no network."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from narrowlab.results import store
from narrowlab.views.report import draw
from support import ROOT

RUN = ROOT / "reports" / "reference" / "images"


def pixels(png):
    return np.array(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)


def test_the_slider_wipes_between_the_stored_images_and_maps_their_difference(
    tmp_path, open_offline
):
    result = store.read(RUN)
    draw(result).save(tmp_path / "report.html")
    page = open_offline(tmp_path / "report.html")
    reference, chosen = (pixels(result.files[f"{name}.png"]) for name in ("fp32", "convrotint4"))
    page.get_by_role("button", name="The images of convrotint4").click()
    page.locator("output", has_text="convrotint4").wait_for()

    def shown(selector, side):
        """The screen's pixel at the centre of each of the picture's."""
        screen = pixels(page.locator(selector).screenshot())
        rows, columns = (
            ((np.arange(side) + 0.5) * size / side).astype(int) for size in screen.shape[:2]
        )
        return screen[np.ix_(rows, columns)]

    page.get_by_label("Image", exact=True).select_option("6")  # the third of the second row
    page.wait_for_function("document.querySelector('canvas.difference').width === 32")
    reference, chosen = reference[32:64, 64:96], chosen[32:64, 64:96]
    slider = page.get_by_label("Wipe")
    box = slider.bounding_box()
    for column in (8, 24):
        slider.click(position={"x": box["width"] * column / 32, "y": 20})
        wiped, left, right = shown(".wipe", 32), np.s_[:, 1 : column - 3], np.s_[:, column + 3 : -1]
        assert (wiped[left] == reference[left]).all() and (wiped[right] == chosen[right]).all()
        assert (reference[left] != chosen[left]).any() and (reference[right] != chosen[right]).any()

    heat = 3 * 255 * np.abs(reference - chosen).max(-1) / 64
    assert np.abs(shown(".difference", 32)[..., 0] - heat.clip(0, 255)).max() <= 1


def test_the_reference_run_judges_six_formats_on_sixteen_images():
    result = store.read(RUN)
    rows = result.select(mode={"pass": "quality"})
    formats = [row for row in rows if result.metric("converted_share", row.contender)]
    assert len(formats) >= 6
    for row in formats:
        assert row.metrics["psnr_db"] and len(row.series["ssim"]) == 16
        assert len(row.series.get("lpips") or row.series["dinov2"]) == 16


def test_a_result_that_travels_without_its_images_says_which_are_missing(tmp_path):
    shutil.copy(RUN / "result.json", tmp_path)
    (missing,) = draw(store.read(tmp_path))["pictures"].parts
    assert ["fp32.png"] in missing.rows


def test_an_artifact_cannot_name_a_file_elsewhere(tmp_path):
    fields = json.loads((RUN / "result.json").read_text())
    fields["rows"][0]["artifacts"] = ["../other.png"]
    (tmp_path / "result.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"damaged \(rows.0.artifacts"):
        store.read(tmp_path)
