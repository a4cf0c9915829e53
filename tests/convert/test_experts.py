"""Stacked experts through planning, quantizing, calibration and every way to save and load."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import narrowlab as nl
from experts_support import FAMILIES, FORMATS, experts_of, mixture_model, routing
from narrowlab.integrations.transformers import NarrowlabConfig
from narrowlab.nn.storage import resident_bytes
from support import ROOT, error, quantized, same_state, tokens

IDS = torch.randint(64, (4, 24), generator=torch.Generator().manual_seed(1))
UP, DOWN = (f"model.layers.0.mlp.experts.{key}" for key in ("gate_up_proj", "down_proj"))
each_family = pytest.mark.parametrize("family", FAMILIES)


def logits(model):
    return model(IDS.to(model.device)).logits


def call_of(experts, m=9, device="cpu", dtype=torch.float32):
    x = tokens(m, experts.config.hidden_size, device=device, dtype=dtype)
    return x, *routing(m, experts.num_experts, device=device)


@each_family
@pytest.mark.parametrize("format", FORMATS)
def test_experts_match_their_dense_block_within_the_formats_error(family, format, device):
    dense = experts_of(family, device, torch.bfloat16)
    ours = quantized(dense, format)
    decoded = nl.dequantize(copy.deepcopy(ours)).float()
    assert type(decoded) is type(dense)
    for m in (1, 9, 70):
        x, chosen, shares = call_of(dense, m, device, torch.bfloat16)
        x *= 3  # enough for gpt-oss's clamps
        y = ours(x, chosen, shares)
        assert error(y, dense(x, chosen, shares)) < (0.25 if "4" in format else 0.035)
        assert error(y, decoded(x.float(), chosen, shares)) < (
            0.025 if format == "convrot8" else 0.008
        )


@each_family
def test_the_plan_lists_each_stack_changes_nothing_and_is_right(family):
    model = mixture_model(family)
    before, size = copy.deepcopy(model), resident_bytes(model)
    table = nl.plan(model, {"*": "w4a16", "down_proj": "w8a16"}).set_index("layer")
    assert same_state(model, before) and table.format[[UP, DOWN]].tolist() == ["w4a16", "w8a16"]
    assert set(table.status[table.index.str.contains(r"gate\.|router")]) == {"skipped"}
    nl.quantize(model, {"*": "w4a16", "down_proj": "w8a16"})
    assert size - resident_bytes(model) == (table.bytes_before - table.bytes_after).sum()
    assert model.num_parameters() == before.num_parameters()
    again = copy.deepcopy(model)
    assert same_state(nl.quantize(again, {"*": "w4a16", "down_proj": "w8a16"}), model)


def test_qwen3_30b_a3b_fits_19_gb():
    with torch.device("meta"):
        sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
        sizes |= {"num_experts": 128, "moe_intermediate_size": 768, "num_hidden_layers": 48}
        model = mixture_model("Qwen3Moe", torch.bfloat16, **sizes, head_dim=128, vocab_size=151936)
    table = nl.plan(model, "w4a16", exclude="lm_head")
    assert round(table.bytes_before.sum() / 1e9, 1) == 61.1 and table.bytes_after.sum() < 18.1e9


@each_family
@pytest.mark.parametrize("left", ["gate_up_proj", "down_proj"])
def test_one_stack_may_stay_dense_or_follow_later(family, left):
    dense = experts_of(family)
    ours, call = nl.quantize(copy.deepcopy(dense), "w8a16", exclude=left), call_of(dense)
    assert isinstance(getattr(ours, left), nn.Parameter) and error(ours(*call), dense(*call)) < 0.02
    assert torch.equal(nl.quantize(ours, "w8a16")(*call), quantized(dense, "w8a16")(*call))


def test_what_cannot_be_converted_is_listed_with_its_reason():
    with pytest.warns(UserWarning, match="experts take w4a16, w8a16, int4g. or convrot8"):
        nl.quantize(mixture_model("Mixtral"), "codebook4")
    with pytest.raises(ValueError, match="has an activation of its own"):
        nl.quantize(experts_of("Mixtral", hidden_act="relu"), "w4a16")
    experts = experts_of("Mixtral")
    experts.forward = lambda x, *_: x
    assert "a forward of its own" in nl.plan(experts, "w4a16").reason[0]
    block = nn.ModuleDict({"router": nn.Linear(128, 4), "experts": experts_of("Mixtral")})
    for _ in range(2):
        assert type(nl.quantize(block, "w8a16").router) is nn.Linear


def test_a_bad_weight_is_named_and_nothing_is_converted():
    model = mixture_model("Qwen3Moe")
    model.get_parameter(DOWN)[3, 1, 1] = torch.nan
    with pytest.raises(ValueError, match=f"{DOWN} holds NaN"):
        nl.quantize(model, "w4a16")
    assert isinstance(model.get_parameter(UP), nn.Parameter)


@each_family
@pytest.mark.parametrize("format", ["w4a16", "int4g128", "convrot8"])
def test_a_checkpoint_fills_a_skeleton_that_has_no_weights(family, format, tmp_path):
    model, file = nl.quantize(mixture_model(family), format), tmp_path / "m.safetensors"
    nl.save(model, file)
    with torch.device("meta"):
        skeleton = type(model)(model.config).eval()
    assert torch.equal(logits(nl.load(skeleton, file)), logits(model))
    assert torch.equal(logits(nl.load(skeleton, file)), logits(model))
    with pytest.raises(RuntimeError, match=f"size mismatch for {UP}"):
        mixture_model(family).load_state_dict(load_file(file), strict=False)
    with pytest.raises(ValueError, match="for another model"):
        nl.load(mixture_model(family, intermediate_size=32, moe_intermediate_size=32), file)


def test_recipes_name_stacks_and_those_that_do_not_leave_them_dense(tmp_path):
    for layers in ({"lm_head": "w8a16"}, {"lm_head": "w8a16", UP: "int4g32"}):
        (recipe := tmp_path / "recipe.json").write_text(
            json.dumps({"version": 1, "layers": layers})
        )
        nl.save(model := nl.quantize(mixture_model("Mixtral"), recipe), tmp_path / "m.safetensors")
        loaded = nl.load(mixture_model("Mixtral"), tmp_path / "m.safetensors")
        assert {
            n: m.format.name for n, m in loaded.named_modules() if hasattr(m, "format")
        } == layers
        assert torch.equal(logits(loaded), logits(model))


@each_family
@pytest.mark.filterwarnings("ignore:the names in this file")
def test_comfys_layout_takes_the_experts_decoded(family, tmp_path):
    model = nl.quantize(mixture_model(family), {"experts": "convrot8"})
    with pytest.warns(UserWarning, match="written decoded, since the layout has no quantized"):
        nl.save(model, tmp_path / "m.safetensors", "comfy")
    (plain := mixture_model(family)).load_state_dict(load_file(tmp_path / "m.safetensors"))
    assert torch.equal(logits(plain), logits(nl.dequantize(model)))


def test_compressed_tensors_refuses_quantized_experts(tmp_path):
    model = nl.quantize(mixture_model("Mixtral"), "w8a16")
    with pytest.raises(ValueError, match='exclude="experts"'):
        nl.save(model, tmp_path / "out", "compressed-tensors")
    assert not any(tmp_path.iterdir())


@each_family
@pytest.mark.parametrize("exclude", [None, "down_proj"])
def test_from_pretrained_quantizes_as_it_reads_and_reloads(family, exclude, tmp_path):
    (dense := mixture_model(family)).save_pretrained(tmp_path / "dense")
    asked, kind = NarrowlabConfig("w4a16", exclude=exclude), type(dense)
    model = kind.from_pretrained(tmp_path / "dense", quantization_config=asked)
    model.save_pretrained(tmp_path / "narrow")
    again, report = kind.from_pretrained(tmp_path / "narrow", output_loading_info=True)
    assert not any(report.values())
    nl.quantize(dense, "w4a16", exclude=exclude)
    for one in (model, again):
        assert not any(p.requires_grad for p in one.model.layers[0].mlp.experts.parameters())
        assert same_state(one, dense) and torch.equal(logits(one), logits(dense))
    assert again.generate(IDS, max_new_tokens=3).shape == (4, 27)
    assert error(logits(again.dequantize()), logits(dense)) < 1e-4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@each_family
def test_the_peak_of_loading_is_the_quantized_size_and_three_dense_stacks(family, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 256, "moe_intermediate_size": 256}
    sizes |= {"num_experts" if family == "Qwen3Moe" else "num_local_experts": 32}
    mixture_model(family).save_pretrained(tmp_path / "small")
    large = mixture_model(family, torch.bfloat16, **sizes, num_hidden_layers=8)
    large.save_pretrained(tmp_path / "large")
    script = ROOT / "tests" / "integrations" / "peak_of_loading.py"
    command = [sys.executable, script, "w4a16,convrot8", tmp_path / "small", tmp_path / "large"]
    returning = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory leaves at once
    lines = subprocess.check_output(command, env=returning, text=True).splitlines()
    print(*lines, sep="\n")
    assert len(lines) == 2
    for _, _, peak, size in map(str.split, lines):
        assert 0.9 * int(size) < int(peak) < int(size) + 3 * large.get_parameter(UP).nbytes


@pytest.mark.parametrize(
    ("family", "format"), [("Mixtral", "int4g32"), ("Qwen3Moe", "w4a16"), ("GptOss", "w4a16")]
)
def test_calibration_beats_rounding_to_nearest(family, format):
    """One family has all its layers calibrated, and the others only their experts."""
    dense, wanted = mixture_model(family), None if family == "Mixtral" else "experts"
    nearest = nl.quantize(copy.deepcopy(dense), format, wanted)
    ours = nl.quantize(copy.deepcopy(dense), format, wanted, calibration=IDS.split(2))
    assert error(logits(ours), logits(dense)) < 0.7 * error(logits(nearest), logits(dense))


@pytest.mark.parametrize("format", ["w4a16", "int4g128", "convrot8"])
def test_an_expert_that_calibration_never_reaches_is_rounded_to_nearest_and_counted(format):
    dense = experts_of("Qwen3Moe")
    call = tokens(40, 128), *routing(40, 5)
    with pytest.warns(UserWarning, match="3 of the experts, which the batches never reach"):
        ours = nl.quantize(copy.deepcopy(dense), format, calibration=[call])
    ours, nearest = nl.dequantize(ours), nl.dequantize(quantized(dense, format))
    for key in ("gate_up_proj", "down_proj"):
        is_same = (getattr(ours, key) == getattr(nearest, key)).flatten(1).all(1)
        assert is_same.tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_the_life_cycle_keeps_codes_and_scales(family, device):
    dense = experts_of(family, device)
    ours, call = quantized(dense, "w4a16"), call_of(dense, device=device)
    expected, other = ours(*call), quantized(experts_of(family, device), "w4a16")
    for state in (ours.state_dict(), dense.state_dict()):
        (loaded := copy.deepcopy(other)).load_state_dict(state)
        assert torch.equal(loaded(*call), expected)
    assert torch.equal(pickle.loads(pickle.dumps(ours)).cpu().to(device)(*call), expected)
    assert torch.equal(
        copy.deepcopy(ours).half().down_proj.decode(torch.float32), ours.down_proj.decode()
    )
    other.down_proj = dense.down_proj
    assert torch.equal(other.down_proj.decode(), ours.down_proj.decode())
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert error(y := ours(*call), expected) < 0.02 and y.dtype == torch.bfloat16


@pytest.mark.parametrize("format", ["w4a16", "convrot8"])
def test_any_number_layout_and_size_of_tokens(format, device):
    ours = quantized(dense := experts_of("Qwen3Moe", device, torch.float16), format)
    for m in (0, 1, 17, 33):
        x, chosen, shares = call_of(dense, m, device, torch.float16)
        x[2:3] = 0
        y = ours(x, chosen, shares)
        assert y.shape == x.shape and not y[2:3].any()
        apart = [torch.stack([one, one], -1)[..., 1] for one in (x, chosen.int(), shares)]
        assert torch.equal(ours(*apart), y)
    for size in (0.02, 30):
        call = size * x, chosen, shares
        assert error(ours(*call), copy.deepcopy(dense).float()(call[0].float(), *call[1:])) < 0.2


def test_a_wrong_call_is_refused_before_a_kernel_sees_it():
    ours = quantized(experts_of("GptOss"), "w8a16")
    x, chosen, shares = call_of(ours)
    for call, name in [
        ((x[:, :-8], chosen, shares), "input"),
        ((x, chosen[1:], shares), "input"),
        ((x, chosen.float(), shares), "top_k_index"),
        ((x, chosen[:, 0], shares[:, 0]), "top_k_index"),
        ((x, chosen, shares[:, :1]), "top_k_weights"),
    ]:
        with pytest.raises(ValueError, match=f"{name} must"):
            ours(*call)
    with pytest.warns(UserWarning, match="frozen"):
        assert not ours.requires_grad_()(x, chosen, shares).requires_grad
    ours.down_proj_bias = nn.Parameter(ours.down_proj_bias[1:], requires_grad=False)
    with pytest.raises(ValueError, match="bias must"), torch.no_grad():
        ours(x, chosen, shares)


def test_offloading_fetches_the_stacks():
    accelerate = pytest.importorskip("accelerate")
    model = nl.quantize(mixture_model("GptOss"), "w4a16")
    expected = logits(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert model.get_submodule(UP).weight_codes.is_meta
    assert torch.equal(model(IDS).logits, expected)


def test_experts_compile_as_one_graph_for_any_number_of_tokens():
    ours = quantized(experts_of("GptOss"), "int4g32")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for m in range(1, 11):
        call = call_of(ours, m)
        assert torch.equal(compiled(*call), ours(*call))


@each_family
@pytest.mark.parametrize("format", ["int4g128", "convrot8"])
def test_gradients_reach_the_tokens_and_the_router(family, format, device):
    ours = quantized(experts_of(family, device), format)
    (x, chosen, shares), found = call_of(ours, device=device), []
    given, gradient = (x.requires_grad_(), shares.requires_grad_()), torch.randn_like(x)
    for experts in (ours, nl.dequantize(copy.deepcopy(ours))):
        found.append(torch.autograd.grad(experts(x, chosen, shares), given, gradient))
    assert max(map(error, *found)) < 1e-4


def test_lora_trains_beside_quantized_experts_and_merges():
    peft = pytest.importorskip("peft")
    model = nl.quantize(mixture_model("GptOss"), "w8a16")
    with pytest.warns(UserWarning, match="experts take no adapter"):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    model(IDS, labels=IDS).loss.backward()
    assert model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.grad.any()
    assert error(logits(model), logits(nl.merge_lora(copy.deepcopy(model)))) < 1e-4
