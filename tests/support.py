"""What several test files share."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import narrowlab as nl
from narrowlab.formats.registry import OURS
from narrowlab.hazards.subject import same_state as same_state
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import target_of

ROOT = Path(__file__).resolve().parents[1]
NAMES = [format.name for format in OURS]
# These differ from another format in their width alone.
OTHER_WIDTHS = re.compile("convrotint[2567]|codebook([12567]|[23]a4)")


def with_slow(values, is_slow):
    """Parameters, of which `make test-slow` takes those that add little."""
    return [pytest.param(one, marks=[pytest.mark.slow] * bool(is_slow(one))) for one in values]


def error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm())


def dense(k=256, n=48, bias=True, device="cpu", dtype=torch.bfloat16, sigma=0.02):
    layer = nn.Linear(k, n, bias=bias).requires_grad_(False)
    layer.weight.normal_(0, sigma)
    if bias:
        layer.bias.normal_(0, sigma)
    return layer.to(device, dtype)


def mlp(device="cpu", dtype=torch.bfloat16):
    layers = dense(256, 256), nn.LayerNorm(256), dense(256, 48)
    return nn.Sequential(*layers).requires_grad_(False).to(device, dtype)


def quantized(model, format):
    return nl.quantize(copy.deepcopy(model), format)


def tokens(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def needs_hopper():
    if target_of(torch.device("cuda", 0)).capability != HOPPER:
        pytest.skip("needs a Hopper GPU")


def papermill(notebook, folder, *arguments, env=None):
    command = [sys.executable, "-m", "papermill", notebook, folder / "out.ipynb"]
    command += ["-p", "out", folder / "run", "-p", "preset", "smoke", *arguments]
    return subprocess.run(command, cwd=ROOT / "notebooks", capture_output=True, text=True, env=env)


class RowInt8:
    """A researcher's format."""

    name = "mine"

    def quantize(self, weight):
        scale = weight.float().abs().amax(1, keepdim=True) / 127
        return {"weight": (weight / scale).round().to(torch.int8), "scale": scale}

    def dequantize(self, tensors, shape):
        return tensors["weight"] * tensors["scale"]
