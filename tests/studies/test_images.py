"""The image study on a tiny Z-Image, loaded from a folder as the real one would be."""

import json
import shutil
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
from huggingface_hub import errors

import zimage_support
from narrowlab.bench import images as metrics
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines import families, random_weights, source, variants
from narrowlab.bench.runner import jobs
from narrowlab.results import store
from narrowlab.studies import images
from pipeline_support import TINY
from support import RowInt8

pytestmark = pytest.mark.xdist_group("images")

PROMPTS = ["a red fox, </script><img src=x onerror=alert(1)>", "=1+1 a blue fox"]


class Broken(RowInt8):
    name = "../broken"

    def linear(self, x, tensors, bias):
        raise RuntimeError("no kernel today")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zimage_support.save_pipeline(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module", autouse=True)
def quick():
    """Neither the perceptual networks nor the device's ceilings are under test here."""

    def unavailable(pixels):
        raise metrics.Unavailable("not in this test")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_lpips", "load_dinov2"):
            patch.setattr(metrics, name, unavailable)
        patch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})
        yield


def run(out, **given):
    defaults = {"device": "cpu", "preset": "smoke", "isolate": False, "out": out, "images": 1}
    defaults |= {"resolution": 32, "steps": 2, "min_features": 192, "formats": "convrot8"}
    defaults["iterations"] = 1
    return images.run(images.Parameters.resolve(**defaults | given))


@pytest.fixture(scope="module")
def report(folder, tmp_path_factory):
    formats = [Broken(), "convrot8", "int8", "fp8"]
    out = tmp_path_factory.mktemp("run")
    return run(out, model=folder, formats=formats, prompts=PROMPTS, dtype="bf16", guidance=1.5)


def test_each_contender_has_its_own_rows_and_leaves_the_pipeline_as_it_was(report):
    result = report.result
    assert {row.contender: row.status for row in result.rows if row.status != "ok"} == {
        "../broken": "failed",
        "../broken fused": "failed",
        "fp8": "skipped",
    }
    assert result.metric("rel_error", "control") == 0 and result.parameters["model"] == "tiny"
    for name in ("convrot8", "convrot8 fused", "int8"):
        assert 0 < result.metric("rel_error", name) < 0.05
        assert result.metric("psnr_db", name) > result.metric("psnr_db", "other seed") + 15
        assert result.metric("resident_bytes", name) < 0.7 * result.metric("resident_bytes", "bf16")
        (step,), (image,) = (result.select(name, mode={"pass": one}) for one in ("step", "image"))
        assert len(step.samples_us) == len(image.samples_us) == 1
    assert result.metric("converted_share", "int8") == result.metric("converted_share", "convrot8")
    fused = result.select("convrot8 fused", mode={"pass": "step"})
    assert [len(row.series["block_fusion_error"]) for row in fused] == [4]


def test_the_stored_images_are_what_the_pipeline_draws_by_itself(report, folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16)
    options = {"num_inference_steps": 2, "guidance_scale": 1.5, "output_type": "pt"}
    drawn = [
        pipeline(prompt, 32, 32, generator=torch.Generator().manual_seed(seed), **options).images
        for seed, prompt in enumerate(PROMPTS, 42)
    ]
    expected = metrics.contact_sheet((torch.cat(drawn).float() * 255).round().byte())
    assert report.path.with_name("bf16.png").read_bytes() == expected


def test_prompts_come_from_a_file_or_a_list_as_typed(tmp_path):
    meant = ["a fox, at dawn", "[a] shop's (sign)"]
    (tmp_path / "my prompts.txt").write_text("\r\n\r\n".join(meant), encoding="utf-8-sig")
    (tmp_path / "prompts.json").write_text(json.dumps(meant, indent=1))
    typed = repr(meant), repr(tuple(meant)), json.dumps(meant), "\n".join(meant)
    for given in (meant, *typed, *tmp_path.iterdir(), *map(str, tmp_path.iterdir())):
        assert images.Parameters.resolve(prompts=given).prompts == meant
    for one in ("(masterpiece), a fox", "[a fox]", "A fox."):
        assert images.Parameters.resolve(prompts=one).prompts == [one]


def test_prompts_stay_text(report, open_offline):
    page = open_offline(report.path)
    assert page.locator("[name=image] option").all_text_contents()[1:] == [
        f"{number}: {prompt}" for number, prompt in enumerate(PROMPTS, 1)
    ]
    assert page.locator("img").count() == len(report.result.files) == 6


def test_a_replay_brings_its_images_along(report, tmp_path):
    run(tmp_path, replay=report.path.parent)
    assert store.read(tmp_path) == report.result


def test_random_weights_give_times_and_no_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [TINY["Z-Image"]])
    report = run(tmp_path, weights="random", fuse="no")
    assert {(row.status, row.mode["pass"]) for row in report.result.rows} == {
        ("ok", "step"),
        ("ok", "image"),
    }
    assert "random weights" in report.finding and not list(tmp_path.glob("*.png"))


def test_torchaos_row_wise_fp8_finds_a_scale_for_every_token_of_the_random_model():
    from torchao.quantization import Float8Tensor, PerRow

    def check(_, inputs):
        quantized = Float8Tensor.from_hp(inputs[0], granularity=PerRow())
        finite.append(bool(quantized.dequantize().isfinite().all()))

    model, finite = random_weights.transformer(TINY["Z-Image"]).requires_grad_(False), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(check)
    model([torch.randn(16, 1, 6, 6)], torch.ones(1), [torch.randn(20, 64)])  # both get padded
    assert len(finite) > 28 and all(finite)


@pytest.mark.slow
def test_compiled_contenders_run_as_graphs_and_agree(folder, tmp_path):
    result = run(tmp_path, model=folder, compile=True, formats="convrot8 int8").result
    compiled = result.select(mode={"compiled": True, "pass": "step"})
    assert [row.contender for row in compiled] == ["fp32", "convrot8 fused", "int8"]


def test_all_the_blocks_of_one_shape_share_a_compiled_graph(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = zimage_support.transformer(n_layers=3)
    inputs = [torch.randn(16, 1, 8, 8)], torch.ones(1), [torch.randn(5, 64)]
    assert torch.equal(*(one(*inputs).sample[0] for one in (variants.compiled(model), model)))
    assert len(graphs) == 3  # for the image's tokens, the caption's, and both


def test_formats_are_held_to_the_layers_that_all_of_them_take():
    def layers(formats):
        parameters = images.Parameters.resolve(preset="smoke", formats=formats, min_features=192)
        return variants.shared_layers(zimage_support.transformer(), parameters)

    assert "layers.0.attention.to_q" in layers("convrot8")
    assert set(layers("convrot8 convrotcomfyw4a4")) < set(layers("convrot8")) - {
        "layers.0.attention.to_q"
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a fox, at dawn", ["a fox, at dawn"]),
        ('["a, b", "c"]', ["a, b", "c"]),
        ("\ufeffun café\r\n\r\n[two]\n", ["un café", "[two]"]),
        (1984, ["1984"]),
    ],
)
def test_prompts_are_not_split_at_commas(text, expected):
    assert images.Parameters.resolve(prompts=text).prompts == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"resolution": 1000}, "nearest valid value is 992"),
        ({"resolution": "1024k"}, "resolution: the run needs about .* smaller resolution"),
        ({"prompts": "prompts.txt"}, "prompts: there is no file prompts.txt"),
        ({"prompts": "[a red fox, a dog]"}, "prompts: .* lack their quotes"),
        ({"guidance": "-1"}, "guidance: '-1' is not a scale"),
        ({"min_features": 4096}, "min_features: no layer is that wide; try 256"),
        ({"weights": "random"}, "weights=random cannot build .*; the choices are Z-Image, FLUX.1"),
        ({"cache": "warm"}, "cache: a pipeline is timed as it runs"),
        ({"model": "/no/such/folder"}, "neither a folder nor a model on the Hub"),
    ],
)
def test_a_bad_parameter_stops_the_run_before_it_starts(given, message, folder, tmp_path):
    with pytest.raises(ParameterError, match=message):
        run(tmp_path / "run", **{"model": folder} | given)
    assert not (tmp_path / "run").exists()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def renamed(path, name):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"_class_name": name}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model_index.json", lambda path: path.unlink(), "has no model_index.json"),
        ("model_index.json", cut_short, "is damaged"),
        ("model_index.json", lambda path: renamed(path, "NewPipeline"), "needs NewPipeline"),
        ("model_index.json", lambda path: renamed(path, "ZImageImg2ImgPipeline"), "takes 'image'"),
        ("text_encoder/model.safetensors", cut_short, "model.safetensors is truncated"),
        ("text_encoder/model.safetensors", lambda path: path.unlink(), "no weights for its text"),
    ],
)
def test_a_damaged_folder_is_named(file, damage, message, folder, tmp_path):
    damage(shutil.copytree(folder, tmp_path / "copy") / file)
    with pytest.raises(ParameterError, match=message):
        run(tmp_path / "run", model=tmp_path / "copy")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated; accept its terms.*weights=random"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model.*weights=random"),
        (errors.RemoteEntryNotFoundError, "is not a diffusers pipeline"),
        (errors.HfHubHTTPError, r"cannot be downloaded \(HTTP 403\).*weights=random"),
    ],
)
def test_the_hubs_refusal_comes_with_the_way_out(kind, message, tmp_path, monkeypatch):
    def refuse(*_):
        raise kind("no", response=mock.Mock(status_code=403, headers={}))

    monkeypatch.setattr(source.huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(ParameterError, match=message):
        run(tmp_path, model="some/model")


@pytest.mark.parametrize(
    ("gigabytes", "message"), [(16, "model: .* a smaller model"), (24, "formats: .* fewer formats")]
)
def test_a_model_too_large_is_refused_before_it_is_built(gigabytes, message, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowlab.runtime.device.memory_bytes", lambda _: gigabytes * 10**9)
    with pytest.raises(ParameterError, match=message):
        run(tmp_path, weights="random", dtype="bf16", formats="convrot8 convrotint8 w8a16")
