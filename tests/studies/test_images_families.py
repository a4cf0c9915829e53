"""The image study on each family: tiny, with random weights or loaded from a folder."""

import copy

import diffusers
import pytest
import torch

import narrowlab as nl
import pipeline_support
from narrowlab.bench import images as metrics
from narrowlab.bench.parameters import ParameterError
from narrowlab.bench.pipelines import families, preflight, random_weights, variants
from narrowlab.bench.pipelines.sampler import Sampler
from narrowlab.bench.pipelines.step import Step
from narrowlab.bench.runner import Skipped, Wrong, jobs
from narrowlab.formats.registry import resolve
from narrowlab.integrations.fusion import fusable_blocks
from narrowlab.studies import images, model
from pipeline_support import TINY

pytestmark = pytest.mark.xdist_group("image families")

SMALL = {"device": "cpu", "resolution": 32, "steps": 1, "formats": "convrot8", "min_features": 128}
WEIGHTS = {  # of the transformer, and the VAE's in millions
    "zimage": (6_154_908_736, 84),
    "flux1": (11_901_408_320, 84),
    "flux2": (32_223_281_152, 84),
    "qwen-image": (20_430_401_088, 127),
    "wan": (14_288_491_584, 127),
}


def slow_but(*quick, among=TINY):
    return [pytest.param(one, marks=[pytest.mark.slow] * (one not in quick)) for one in among]


@pytest.fixture
def tiny(monkeypatch):
    def unavailable(pixels):
        raise metrics.Unavailable("not in this test")

    monkeypatch.setattr(families, "FAMILIES", list(TINY.values()))
    monkeypatch.setattr(metrics, "load_lpips", unavailable)
    monkeypatch.setattr(metrics, "load_dinov2", unavailable)
    monkeypatch.setattr(jobs, "measure_ceilings", lambda *_: {"copy_gb_s": 1e6, "tflops_16": 1e3})


def resolved(**given):
    frames = {"frames": 5} if str(given.get("model")).endswith("Wan") else {}
    return images.Parameters.resolve(**SMALL | frames | given)


def run(out, **given):
    return images.run(resolved(out=out, isolate=False, iterations=1, images=1, **given))


def step_of(name, **given):
    return Step(preflight.prepare(resolved(model=name, weights="random", steps_only=True, **given)))


def shipped(name):
    """What convrot8 is called once it is fused, in a family that can be."""
    with torch.device("meta"):
        return "convrot8" + " fused" * bool(fusable_blocks(random_weights.transformer(TINY[name])))


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_random_model_has_the_size_of_the_real_one(name):
    family = families.family_named(name)
    pipeline = random_weights.pipeline(torch.device("meta"), torch.bfloat16, 0, family)
    sizes = pipeline.transformer.num_parameters(), round(pipeline.vae.num_parameters() / 1e6)
    assert sizes == WEIGHTS[name]


@pytest.mark.parametrize("name", ["flux1", "FLUX.1", "flux.1-dev", "black-forest-labs/FLUX.1-dev"])
def test_a_short_name_is_the_hub_id(name):
    for weights in ("pretrained", "random"):
        assert resolved(model=name, weights=weights).model == "black-forest-labs/FLUX.1-dev"


def test_a_folder_goes_before_a_short_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wan").mkdir()
    assert resolved(model="wan").folder == tmp_path / "wan"


@pytest.mark.parametrize("blocks", ["6+12", "6, 12", "6 + 12", [6, 12]])
def test_blocks_cut_each_stack(blocks):
    given = resolved(model="flux1", weights="random", blocks=blocks)
    with torch.device("meta"):
        cut = random_weights.transformer(given.family, given.blocks)
    assert (len(cut.transformer_blocks), len(cut.single_transformer_blocks)) == (6, 12)


def test_wan_is_480p_and_81_frames_unless_told_otherwise(tiny):
    class Seen(Exception):
        pass

    def look(_, args, kwargs):
        raise Seen(kwargs["hidden_states"][0, 0].numel() // 4)

    given = images.Parameters.resolve(device="cpu", model="wan", weights="random")
    sampler = Sampler(preflight.prepare(given))
    sampler.dense.register_forward_pre_hook(look, with_kwargs=True)
    with pytest.raises(Seen, match="32760"):
        sampler.one_image(sampler.dense)
    assert resolved(resolution=720, frames=81).width == 1280


@pytest.mark.parametrize("name", slow_but("Wan"))
def test_a_step_is_measured_with_8_bit_attention_and_with_a_lora(name, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "MIN_TOKENS", 0)
    options = {"steps_only": True, "attention": True, "lora": 8, "dtype": "bf16"}
    report = run(tmp_path, model=name, weights="random", **options)
    result, ours = report.result, shipped(name)
    assert {(row.status, row.reason, row.mode["pass"]) for row in result.rows} == {
        ("ok", None, "step")
    }
    rows = {row.contender: row for row in result.rows}
    plain, quick, adapted = (rows[ours + one] for one in ("", " + 8-bit attention", " + LoRA"))
    assert "attention=" in quick.impl and "attention=" not in plain.impl
    assert adapted.metrics["resident_bytes"] > plain.metrics["resident_bytes"]
    for row in (plain, quick, adapted):
        assert 0 < row.metrics["rel_error"] < 0.05
        assert row.metrics["peak_bytes"] >= row.metrics["resident_bytes"]
    assert "rank-8 LoRA" in report.finding and TINY[name].hub_id.split("/")[1] in report.finding


def test_attention_that_would_stay_dense_is_skipped(tiny, tmp_path):
    given = {"steps_only": True, "attention": True, "fuse": False}
    result = run(tmp_path, model="zimage", weights="random", **given).result
    (skipped,) = (row for row in result.rows if row.status != "ok")
    assert (skipped.contender, skipped.status) == ("convrot8 + 8-bit attention", "skipped")
    assert "under 4,096 tokens" in skipped.reason


def test_a_lora_that_changes_nothing_is_wrong(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "with_lora", lambda model, rank: variants.twin(model))
    given = {"blocks": 1, "steps_only": True, "fuse": False}
    result = run(tmp_path, model="qwen-image", weights="random", lora=True, **given).result
    found = [(row.contender, row.status) for row in result.rows if row.status != "ok"]
    assert found == [("convrot8 + LoRA", "wrong")]


def test_a_fused_block_that_passes_its_lora_by_is_wrong(tiny):
    step = step_of("flux1", lora=8)
    converted, step = images.convert(step, resolve("convrot8")), step.with_lora(8)
    unfused, plain = images.add_lora(step, *converted)
    bypassing = variants.twin(unfused)
    for layer in bypassing.single_transformer_blocks.modules():
        if hasattr(layer, "lora_A"):
            layer.enable_adapters(False)
    assert plain.metrics["rel_error"] < 0.05
    with pytest.raises(Wrong, match="fusing moves a block"):
        images.compare_blocks(step, unfused, bypassing, "fusing", 2**-6)


def test_a_fused_model_that_runs_unfused_is_skipped(tiny):
    step = step_of("zimage")
    fused = variants.fused(step.dense)
    fused.layers[0].attention.register_forward_hook(lambda *_: None)
    with pytest.raises(Skipped, match="unfused"), variants.no_fallback():
        step(fused)


def test_the_lora_is_on_every_layer_of_the_blocks_and_the_same_in_any_format(tiny):
    step = step_of("flux1")
    quantized = nl.quantize(variants.twin(step.dense), "convrot8")
    ours, theirs = (variants.with_lora(one, 4).state_dict() for one in (quantized, step.dense))
    linears = [name for name, one in step.dense.named_modules() if type(one) is torch.nn.Linear]
    expected = [f"{name}.lora_B.default.weight" for name in linears if "blocks." in name]
    assert [name for name in ours if "lora_B" in name] == expected
    assert all(ours[name].any() and torch.equal(ours[name], theirs[name]) for name in expected)
    assert not [name for name in step.dense.state_dict() if "lora" in name]


@pytest.mark.parametrize("stream", ["encoder_hidden_states", "hidden_states"])
def test_a_fault_in_one_stream_of_a_block_shows_at_its_size(stream, tiny):
    step = step_of("qwen-image")
    faulty = copy.deepcopy(step.dense)
    right = faulty.transformer_blocks[1].forward

    def overshoot(**given):
        outputs = dict(zip(("encoder_hidden_states", "hidden_states"), right(**given), strict=True))
        return tuple((outputs | {stream: given[stream].lerp(outputs[stream], 1.1)}).values())

    faulty.transformer_blocks[1].forward = overshoot
    moved = step.block_errors(step.dense, faulty)["block_fusion_error"]
    assert moved == [0, pytest.approx(0.1, rel=0.01)]


@pytest.mark.parametrize("name", slow_but("Qwen-Image", among=["FLUX.1", "FLUX.2", "Qwen-Image"]))
def test_a_loaded_pipeline_draws_what_it_would_by_itself(name, tiny, tmp_path):
    folder = pipeline_support.save_pipeline(name, tmp_path / name)
    report = run(tmp_path / "run", model=folder, prompts="a red fox", guidance=3)
    assert {row.status for row in report.result.rows} == {"ok"}
    ours, other = (report.result.metric("psnr_db", one) for one in (shipped(name), "other seed"))
    assert ours > other + 15
    guided = {"guidance_scale": 3}
    if name == "Qwen-Image":
        guided = {"true_cfg_scale": 3, "negative_prompt": " "}
    options = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "pt"}
    drawn = diffusers.DiffusionPipeline.from_pretrained(folder)(
        prompt="a red fox", generator=torch.Generator().manual_seed(42), **options, **guided
    )
    expected = metrics.contact_sheet((drawn.images * 255).round().byte())
    assert report.path.with_name("fp32.png").read_bytes() == expected


def test_a_loaded_video_pipeline_gives_steps_and_no_pictures(tiny, tmp_path):
    folder = pipeline_support.save_pipeline("Wan", tmp_path / "Wan")
    report = run(tmp_path / "run", model=folder, dtype="bf16", guidance=5, min_features=0)
    assert {(row.status, row.mode["pass"]) for row in report.result.rows} == {("ok", "step")}
    assert "32p and 5 frames" in report.finding and not report.result.files
    loaded = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16).transformer
    built = random_weights.pipeline(torch.device("cpu"), torch.bfloat16, 0, TINY["Wan"]).transformer
    types = [{k: v.dtype for k, v in one.state_dict().items()} for one in (loaded, built)]
    assert types[0] == types[1] and torch.float32 in types[0].values()
    with pytest.raises(ParameterError, match=r"^model: .* makes video"):
        model.run(model.Parameters.resolve(device="cpu", model=folder, out=tmp_path / "model"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Z-Image", "FLUX.1", "FLUX.2", "Qwen-Image"])
def test_random_weights_time_whole_images(name, tiny, tmp_path):
    result = run(tmp_path, model=name, weights="random", guidance=3).result
    found = {(row.status, row.mode["pass"]) for row in result.rows}
    assert found == {("ok", "step"), ("ok", "image")}


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_the_baseline_alone_can_be_compiled(name, tiny, tmp_path):
    given = {"steps_only": True, "compile": "baseline", "dtype": "bf16"}
    report = run(tmp_path, model=name, weights="random", **given)
    assert [row.contender for row in report.result.select(mode={"compiled": True})] == ["bf16"]
    table = report["speed"].parts[-1]
    at = [column.title for column in table.columns].index("vs compiled bf16")
    assert all(row[at].value > 0 for row in table.rows)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "flux3"}, r"model: weights=random cannot build flux3; did you mean 'FLUX\."),
        ({"model": "flux1", "blocks": 6}, r"blocks: FLUX.1 has 19\+38; give two such counts"),
        ({"model": "wan", "blocks": 41}, "blocks: Wan has 40; give one count, and no more"),
        ({"blocks": 0}, "blocks: 0 is too small"),
        ({"blocks": 3, "weights": "pretrained"}, "blocks: .* set weights=random"),
        ({"model": "wan", "frames": 80}, "frames: .* nearest valid value is 81"),
        ({"model": "wan", "blocks": 1, "frames": 4_000_001, "resolution": 480}, "fewer frames"),
        ({"model": "wan", "blocks": 1, "steps_only": False}, "steps_only: .* makes video"),
        ({"frames": 81, "blocks": 1}, "frames: .* makes no video"),
        ({"compile": "basline"}, "compile: .* did you mean 'baseline'"),
        ({"lora": "mine.safetensors"}, "lora: .* not a whole number"),
        ({"lora": True, "formats": "int8"}, "lora: it goes with our formats"),
        ({"attention": True, "formats": "bf16"}, "attention: it goes with our formats"),
    ],
)
def test_a_bad_parameter_stops_the_run_before_it_starts(given, message, tmp_path):
    with pytest.raises(ParameterError, match=message):
        run(tmp_path / "run", **{"weights": "random"} | given)
    assert not (tmp_path / "run").exists()
