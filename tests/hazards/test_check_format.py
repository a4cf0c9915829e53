"""Each fault that is planted in a format fails the check that is there to find it."""

import threading

import pytest
import torch
from torch.nn import functional

import narrowlab as nl
from narrowlab import hazards
from support import dense


class Sound:
    name = "mine"

    def quantize(self, weight):
        scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return {"codes": (weight / scale).round().to(torch.int8), "scale": scale}

    def dequantize(self, tensors, shape):
        return tensors["codes"] * tensors["scale"]

    def linear(self, x, tensors, bias):
        weight = tensors["codes"] * tensors["scale"]
        return functional.linear(x.float(), weight, None if bias is None else bias.float())


class Groups(Sound):
    def quantize(self, weight):
        return super().quantize(weight.view(len(weight), -1, 64).flatten(1))


class Declines(Groups):
    def why_not(self, shape):
        return "K must be divisible by 64" if shape[1] % 64 else None


class NoBias(Sound):
    def linear(self, x, tensors, bias):
        return super().linear(x, tensors, None)


class DividesByZero(Sound):
    def linear(self, x, tensors, bias):
        scale = x.float().abs().amax(1, keepdim=True)
        return super().linear(x / scale * scale, tensors, bias)


class CoarseFloor(Sound):
    def quantize(self, weight):
        scale = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-4)
        return {"codes": (weight / scale).round().to(torch.int8), "scale": scale}


class OneScaleForAllTokens(Sound):
    def linear(self, x, tensors, bias):
        return super().linear(x + 0 * x.abs().max(), tensors, bias)


class ReadsOldMemory(Sound):
    def linear(self, x, tensors, bias):
        return super().linear(x, tensors, bias) + 0 * torch.empty(1, device=x.device)


class KeepsState(Sound):
    def quantize(self, weight):
        tensors = super().quantize(weight)
        self.scale = tensors["scale"]
        return tensors

    def linear(self, x, tensors, bias):
        return super().linear(x, tensors | {"scale": self.scale}, bias)


class Reseeds(Sound):
    def quantize(self, weight):
        torch.manual_seed(1)
        return super().quantize(weight)


class Shrinks(Sound):
    def quantize(self, weight):
        return super().quantize(0.97 * weight)


class HoldsALock(Sound):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.xdist_group("tens of gigabytes")
def test_a_sound_format_passes(device):
    before = torch.get_rng_state()
    verdicts = nl.check_format(Sound(), device)
    assert verdicts.failed == [], verdicts
    skipped = {hazard for hazard, verdict in verdicts.items() if verdict.status == "skipped"}
    assert skipped == {"Launch", "Size"} if device.type == "cpu" else skipped <= {"Size"}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("format", "hazard", "detail"),
    [
        (Groups, "Shapes", "K=100, N=48 (pad it, or decline it in why_not): RuntimeError"),
        (Shrinks, "Second rounding", "its own decoded weight"),
        (NoBias, "Product", "from its reference"),
        (DividesByZero, "Zeros", "is a scale 0?"),
        (CoarseFloor, "Range", "weights of σ=0.0002"),
        (OneScaleForAllTokens, "Bad token", "spoils other rows"),
        (ReadsOldMemory, "Old memory", "NaN"),
        (KeepsState, "Life cycle", "keep state in the tensors"),
        (Reseeds, "Global state", "global generator"),
        (HoldsALock, "Worker", "isolate=False"),
    ],
)
def test_a_fault_is_found_and_explained(monkeypatch, format, hazard, detail):
    monkeypatch.setattr(hazards, "CHECKS", {hazard: hazards.CHECKS[hazard]})
    verdicts = nl.check_format(format, "cpu")
    assert verdicts.failed == [hazard] and detail in verdicts[hazard].detail
    assert repr(verdicts).startswith(f"mine on cpu: 1 failed\n{hazard:<15} FAILED")


def test_a_format_can_decline_a_shape(monkeypatch):
    monkeypatch.setattr(hazards, "CHECKS", {"Shapes": hazards.CHECKS["Shapes"]})
    assert "it declines 100→48, 257→48" in nl.check_format(Declines(), "cpu")["Shapes"].detail
    assert nl.plan(dense(100), Declines()).reason[0] == "K must be divisible by 64"
