"""A planted error, in a kernel with a large bias, shows in every study that reports one."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import zimage_support
from narrowlab import bench, views
from narrowlab.bench import layers
from narrowlab.bench.pipelines import preflight
from narrowlab.bench.pipelines.step import Step
from narrowlab.bench.runner import jobs
from narrowlab.nn.linear import QuantLinear
from narrowlab.results import store
from narrowlab.studies import adaln, codebook, explore, ffn, images, micro, model, vram_drift
from support import RowInt8, error

QUICK = {"device": "cpu", "dtype": "fp32", "isolate": False, "cache": "warm"}
QUICK |= {"iterations": 1, "warmup": 0}
PLANTED, BIAS = 0.2, 50.0
FOUND = pytest.approx(PLANTED, rel=0.06)


class Coarse(RowInt8):
    """A right kernel, on weights that are 20% too large."""

    def dequantize(self, tensors, shape):
        return (1 + PLANTED) * super().dequantize(tensors, shape)


class Faulty(RowInt8):
    """Right weights, and a kernel whose product is 20% too large."""

    name = "faulty"

    def linear(self, x, tensors, bias):
        return functional.linear(x, Coarse().dequantize(tensors, None).to(x.dtype), bias)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})
    monkeypatch.setenv(store.ROOT_VARIABLE, str(tmp_path))


@pytest.fixture
def large_biases(monkeypatch):
    """In every layer of width 64 that a study builds, which is never a hidden one."""
    plain = layers.frozen_linear

    def biased(weight, bias=None):
        if len(weight) == 64 and bias is not None:
            bias.copy_(BIAS * torch.linspace(-1, 1, 64))
        return plain(weight, bias)

    monkeypatch.setattr(layers, "frozen_linear", biased)


def run(study, **given):
    return study.run(study.Parameters.resolve(**QUICK | given))


def errors(report, **labels):
    return dict(report.select(**labels)[["contender", "error"]].values)


def caught(report, name):
    """The distance from its reference for which a contender was marked wrong."""
    (found,) = {row.metrics["kernel_error"] for row in report.result.rows if row.contender == name}
    assert {row.status for row in report.result.rows if row.contender == name} == {"wrong"}
    return found


def biased_layer(k=64, n=64):
    layer = nn.Linear(k, n).requires_grad_(False)
    layer.bias.copy_(BIAS * torch.randn(n))
    return layer


def test_ffn_gives_four_bits_their_true_error():
    given = {"shapes": "256x512x256", "activations": "swiglu", "bits": 4, "M": 4, "dtype": "bf16"}
    report = run(ffn, **given)
    assert 0.13 < errors(report)["auto"] < 0.17
    assert f"with {views.percent(errors(report)['auto'])} output error" in report.finding


def test_ffn(large_biases, monkeypatch):
    given = {"shapes": "256x256x64", "activations": "gelu", "bits": 8, "M": 2}
    assert 0.005 < errors(run(ffn, **given))["auto"] < 0.02
    right = ffn.nl.QuantFFN.forward

    def faulty(self, *arguments, **options):
        y = right(self, *arguments, **options)
        return y + PLANTED * (y - self.down.bias)

    monkeypatch.setattr(ffn.nl.QuantFFN, "forward", faulty)
    assert caught(run(ffn, **given), "auto") == FOUND


def test_codebook(large_biases, monkeypatch):
    draw, right = codebook.gaussian, codebook.Packed.forward
    monkeypatch.setattr(codebook, "gaussian", lambda *at: draw(*at) * (BIAS if at[1] == 2 else 1))
    monkeypatch.setattr(codebook.Packed, "forward", lambda self, x: right(self, (1 + PLANTED) * x))
    monkeypatch.setattr(codebook, "OURS", [])
    assert caught(run(codebook, shapes="64x32", bits=4, rows=2, bias=True), "packed") == FOUND


def test_adaln(monkeypatch):
    right, plain = adaln.ops.adaln, adaln.Producer.__init__

    def shifted(self, *arguments):
        plain(self, *arguments)
        self.shift += BIAS

    def faulty(x, scale, shift, **options):
        is_timed = options["out"] is not None
        return right(x, scale + PLANTED * is_timed * (1 + scale), shift, **options)

    monkeypatch.setattr(adaln.Producer, "__init__", shifted)
    monkeypatch.setattr(adaln.ops, "adaln", faulty)
    monkeypatch.setitem(adaln.PRODUCERS, "adaln_fp8", adaln.Kind("vectors", None, [(8, 64)]))
    assert caught(run(adaln, producers="adaln_fp8"), "fused") == FOUND


def test_vram_drift(large_biases):
    report = run(vram_drift, formats=[Coarse(), Faulty()], blocks=1, tokens=16, dim=64)
    (row,) = report.select(contender="mine", model="stack", pass_="inference").itertuples()
    assert row.series["drift_gaussian"][0] == pytest.approx(row.error, rel=1e-3)
    assert [row.error, *row.series["drift_outliers"]] == [FOUND] * 2
    assert report.result.metric("gradient_error", "mine") > PLANTED
    assert {row.status for row in report.result.rows if row.contender == "faulty"} == {"wrong"}


def test_micro_and_explore(monkeypatch):
    plain = layers.frozen_linear
    bias = BIAS * torch.randn(64)
    monkeypatch.setattr(layers, "frozen_linear", lambda weight: plain(weight, bias))
    given = {"shapes": "8x64x64", "formats": [Coarse(), Faulty()]}
    report = run(micro, **given, train=False)
    assert errors(report)["mine"] == FOUND and caught(report, "faulty") == FOUND
    parameters = explore.Parameters.resolve(**given, device="cpu", dtype="fp32", cache="warm")
    assert errors(explore.measure(parameters, (8, 64, 64), "mine", 30))["mine"] == FOUND


def test_model():
    given = {"model": nn.Sequential(biased_layer()), "inputs": torch.randn(16, 64), "budget": 12}
    report = run(model, **given, formats=[Coarse(), Faulty()], probes=64)
    assert errors(report, pass_="quality")["mine"] == FOUND and caught(report, "faulty") == FOUND
    ((own, damage, _),) = (
        report.select(contender="mine", pass_="sensitivity").series.item().values()
    )
    assert own == FOUND and damage == pytest.approx(PLANTED**2, rel=0.5)


def test_images(tmp_path):
    given = {"model": zimage_support.save_pipeline(tmp_path / "tiny"), "resolution": 32, "steps": 1}
    step = Step(preflight.prepare(images.Parameters.resolve(**given, device="cpu")))
    (last,) = (one.linear for one in step.dense.all_final_layer.values())
    last.bias.data += BIAS
    step.expected = step(step.dense)
    step.bias, faulty = step._output_bias(), copy.deepcopy(step.dense)
    next(iter(faulty.all_final_layer.values())).linear.weight.data *= 1 + PLANTED
    assert step.error(faulty) == FOUND

    def overshoot(block):
        right = block.forward
        block.forward = lambda x, *rest, **named: x.lerp(right(x, *rest, **named), 1 + PLANTED)

    overshoot(faulty.layers[-1])
    assert max(step.block_errors(step.dense, faulty)["block_fusion_error"]) == FOUND


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x / BIAS)


@pytest.mark.parametrize("kind", ["module", "residual", "function", "named"])
@pytest.mark.parametrize("M", [1, 8])
def test_a_study_of_the_users_own(kind, M):
    @bench.study("Mine?")
    def mine(case, contender):
        dense, x = biased_layer(), case.randn(M, 64) * (BIAS if kind == "residual" else 1)
        ours = case.quantized(dense, contender)
        if kind == "residual":
            return bench.Timed(Residual(ours), x, expect=Residual(dense)(x), tolerance=0.3)
        if kind == "named":
            return bench.Timed(
                lambda x: ours(x), x, expect=dense(x), offset=dense.bias, tolerance=1
            )
        parts = (
            (ours, x) if kind == "module" else (functional.linear, x, ours.weight + 0, ours.bias)
        )
        return bench.Timed(*parts, expect=dense(x), tolerance=0.3)

    assert errors(mine.run(["fp32", Coarse()], **QUICK))["mine"] == FOUND


def test_an_output_that_only_resembles_its_input_keeps_its_plain_error():
    x, norm = torch.rand(8, 64), nn.RMSNorm(64)
    for parts in ((norm, x), (torch.mul, x, norm.weight), (torch.add, x, x / 100)):
        expect = parts[0](*parts[1:])
        timed = bench.Timed(*parts, expect=expect, tolerance=1)
        assert timed.verify(1.01 * expect)["rel_error"] == pytest.approx(0.01, rel=1e-3)


def test_rounding_a_large_bias_is_no_fault_of_a_kernel():
    dense, x = biased_layer(256).bfloat16(), torch.randn(8, 256).bfloat16()
    layer = layers.converted(dense, images.Parameters.resolve(formats="w8a16").formats[0])
    assert isinstance(layer, QuantLinear)
    exact = functional.linear(x.float(), layers.decoded_weight(layer), dense.bias.float())
    found = bench.Timed(layer, x, expect=exact).verify(layer(x))["rel_error"]
    assert found > 2**-7 > error(layer(x), exact)
