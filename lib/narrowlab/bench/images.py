"""How far images are from their references. All are (count, 3, height, width) bytes.

Perceptual networks run on the CPU, where they take no memory from the contenders.
"""

import io
import math
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import constants
from PIL import Image
from skimage.metrics import structural_similarity
from torch import Tensor
from torch.nn import functional

from narrowlab.results.sheets import grid

Distance = Callable[[Tensor, Tensor], Tensor]  # between two batches of floats from 0 to 1

DINOV2, DINOV2_PIXELS = "facebook/dinov2-small", 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ALEXNET_LEAST_PIXELS = 31


class Unavailable(Exception):
    """A perceptual distance cannot be had here. No other network ever stands in under its name."""


class Verdict(NamedTuple):
    metrics: dict[str, float]
    series: dict[str, list[float]]  # a value for each image
    identical: bool
    unmeasured: dict[str, str]


class Judge:
    """PSNR, SSIM and LPIPS against `reference`; DINOv2 distance too, if LPIPS cannot be had."""

    def __init__(self, reference: Tensor) -> None:
        self.reference = reference
        self.distances: dict[str, Distance] = {}
        self.unmeasured: dict[str, str] = {}
        for name, load in (("lpips", load_lpips), ("dinov2", load_dinov2)):
            try:
                self.distances[name] = load(min(reference.shape[2:]))
                break
            except Unavailable as reason:
                self.unmeasured[name] = str(reason)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Verdict:
        pairs = list(zip(images.split(1), self.reference.split(1), strict=True))
        series = {"ssim": [_ssim(*pair) for pair in pairs]}
        for name, distance in self.distances.items():
            series[name] = [float(distance(a / 255, b / 255)) for a, b in pairs]
        series = {name: [round(value, 6) for value in values] for name, values in series.items()}
        metrics = {name: round(statistics.fmean(values), 6) for name, values in series.items()}
        # Over all the images at once, so that one identical image does not make it infinite.
        if squared := float((images.double() - self.reference).square().mean()):
            metrics["psnr_db"] = round(10 * math.log10(255**2 / squared), 3)
        unmeasured = self.unmeasured | ({} if squared else {"psnr_db": "identical"})
        return Verdict(metrics, series, not squared, unmeasured)


def _ssim(image: Tensor, reference: Tensor) -> float:
    """With the Gaussian window of Wang et al., which is not scikit-image's default."""
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    a, b = image[0].numpy(), reference[0].numpy()
    return float(structural_similarity(a, b, channel_axis=0, data_range=255, **window))


def load_lpips(pixels: int) -> Distance:
    """The `lpips` package holds only the heads; torchvision downloads the AlexNet under them."""
    import lpips
    from torchvision.models import AlexNet_Weights

    if pixels < ALEXNET_LEAST_PIXELS:
        raise Unavailable("images too small for AlexNet")
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(AlexNet_Weights.IMAGENET1K_V1.url).name)
    if constants.HF_HUB_OFFLINE and not cached.is_file():
        raise Unavailable("offline, and AlexNet is not cached")
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # on `pretrained=`
            network = lpips.LPIPS(net="alex", pnet_rand=False, verbose=False)
    except Exception as error:
        raise Unavailable(_why("AlexNet", error)) from None
    return lambda a, b: network(a, b, normalize=True)


def load_dinov2(pixels: int) -> Distance:
    """One minus the cosine between the class tokens of the two whole images."""
    from transformers import Dinov2Model

    try:
        network = Dinov2Model.from_pretrained(DINOV2)
    except Exception as error:
        raise Unavailable(_why("DINOv2", error)) from None
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))

    def embed(images: Tensor) -> Tensor:
        resized = functional.interpolate(images, DINOV2_PIXELS, mode="bicubic", antialias=True)
        return network((resized.clamp(0, 1) - mean) / std).pooler_output.double()

    return lambda a, b: (1 - functional.cosine_similarity(embed(a), embed(b))).clamp(min=0)


def _why(network: str, error: Exception) -> str:
    """Short enough for a table's cell, and free of the paths and hosts in the error's text."""
    verb = "downloaded" if isinstance(error, OSError) else "loaded"
    return f"{network} could not be {verb} ({type(error).__name__})"


def contact_sheet(images: Tensor) -> bytes:
    """All the images as one PNG, row by row."""
    columns, rows = grid(len(images))
    tiles = functional.pad(images, (0, 0, 0, 0, 0, 0, 0, rows * columns - len(images)), value=255)
    pixels = tiles.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
