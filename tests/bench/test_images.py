import io
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from narrowlab.bench import images


@pytest.fixture
def pictures():
    return torch.randint(20, 230, (3, 3, 32, 40), dtype=torch.uint8)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(images.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr("transformers.Dinov2Model.from_pretrained", refuse)


def test_without_a_backbone_there_is_a_reason_and_never_a_number(pictures):
    verdict = images.Judge(pictures)(pictures + 5)
    assert verdict.unmeasured == {
        "lpips": "AlexNet could not be downloaded (URLError)",
        "dinov2": "DINOv2 could not be downloaded (URLError)",
    }
    assert verdict.metrics.keys() == {"psnr_db", "ssim"}
    assert "too small" in images.Judge(pictures[..., :16]).unmeasured["lpips"]


def test_lpips_runs_on_the_weights_that_torchvision_fetches(pictures, monkeypatch):
    import lpips

    # These stand in for the download, to show that it is what the distance is computed with.
    weights = torchvision.models.alexnet()
    source = type(torchvision.models.AlexNet_Weights.IMAGENET1K_V1)
    monkeypatch.setattr(source, "get_state_dict", lambda *_, **__: weights.state_dict())
    others = pictures.flip(0)
    verdict = images.Judge(pictures)(others)
    with pytest.warns(UserWarning, match="deprecated"):
        expected = lpips.LPIPS(verbose=False)(others / 127.5 - 1, pictures / 127.5 - 1)
    assert verdict.series["lpips"] == pytest.approx(expected.flatten().tolist(), abs=1e-5)
    assert (
        verdict.metrics["lpips"] > 0 and not verdict.unmeasured and "dinov2" not in verdict.series
    )


def test_psnr_is_finite_unless_every_image_is_identical(pictures):
    judge, others = images.Judge(pictures), pictures.clone()
    same = judge(others)
    assert same.identical and "psnr_db" not in same.metrics and same.metrics["ssim"] == 1
    others[1] -= 7
    verdict, expected = judge(others), peak_signal_noise_ratio(pictures.numpy(), others.numpy())
    assert not verdict.identical and verdict.metrics["psnr_db"] == pytest.approx(expected, abs=1e-3)
    assert [value == 1 for value in verdict.series["ssim"]] == [True, False, True]


def test_a_contact_sheet_holds_the_images_exactly_and_row_by_row(pictures):
    sheet = np.array(Image.open(io.BytesIO(images.contact_sheet(pictures))))
    assert sheet.shape == (64, 80, 3)
    for index, (top, left) in enumerate([(0, 0), (0, 40), (32, 0)]):
        assert (
            sheet[top : top + 32, left : left + 40] == pictures[index].permute(1, 2, 0).numpy()
        ).all()
