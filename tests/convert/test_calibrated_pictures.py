"""The real weights of DDPM, which are downloaded from Hugging Face."""

import time

import pytest

import narrowlab as nl
from narrowlab.bench.models import diffusion
from narrowlab.bench.models.parameters import Parameters
from narrowlab.bench.pipelines.variants import twin

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:left unquantized")]


def test_ddpm_gains_three_decibels_at_four_bits():
    """Calibrated on the steps of 16 images, and judged on 16 from other noise."""
    given = {"model": "google/ddpm-cifar10-32", "images": 16, "steps": 10, "convolutions": True}
    task = diffusion.Denoising(diffusion.prepare(Parameters.resolve(**given, device="cpu")), True)
    expected, psnr_db = task.sampler.all_images(task.dense).double(), []
    for batches in (None, task.calibrating):
        start = time.process_time()
        model = nl.quantize(twin(task.dense), "w4a16", convolutions=True, calibration=batches)
        seconds, errors = time.process_time() - start, task.sampler.all_images(model) - expected
        psnr_db.append(float(10 * (255**2 / errors.square().mean()).log10()))
    print(f"{psnr_db[0]:.1f} dB, and {psnr_db[1]:.1f} after {seconds:.0f} s of calibration")
    assert psnr_db[1] > psnr_db[0] + 3
