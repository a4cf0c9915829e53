"""compressed-tensors folders, against that library and transformers."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

import narrowlab as nl
from hub_support import flux, gpt2_with_head, llama, run
from narrowlab.formats.registry import BY_NAME
from narrowlab.integrations.compressed.schemes import EXPORTED, INT8, why_not_exported
from narrowlab.integrations.transformers import NarrowlabConfig
from narrowlab.nn.owner import quantized_layers
from support import ROOT, error

pytestmark = pytest.mark.filterwarnings("ignore:left unquantized")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXED = {
    "self_attn": "w4a16",
    "self_attn.o_proj": "w8a8fp8",
    "mlp": "int4g64",
    "down_proj": "w8a16",
}
BF16_ROUNDING = 2**-8  # of a scale, and then of a weight


def dense(**options):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = LlamaConfig(**sizes | options, num_hidden_layers=1, vocab_size=48)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.layers[0].self_attn.k_proj.weight.data *= 5.3
    return model.eval()


def export(model, folder):
    nl.save(model, folder, layout="compressed-tensors")
    return folder


def theirs(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    run(model)  # its first call decodes the weights
    return model


def ours(folder):
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return nl.load(skeleton, folder).eval()


def weight_error(model, other):
    return max(
        error(other.get_submodule(name).weight, layer.decode(torch.float32))
        for name, layer in quantized_layers(model).items()
    )


def edit(folder, change):
    fields = json.loads((file := folder / "config.json").read_text())
    change(fields["quantization_config"])
    file.write_text(json.dumps(fields))


@pytest.mark.filterwarnings("error:sharing")
@pytest.mark.parametrize("format", [*EXPORTED, MIXED], ids=[*EXPORTED, "mixed"])
def test_transformers_and_we_read_the_same_weights(format, tmp_path):
    model = nl.quantize(dense(tie_word_embeddings=format is MIXED), format)
    before = run(model)
    export(model, tmp_path)
    assert torch.equal(run(model), before) and not hasattr(model.config, "quantization_config")
    assert weight_error(model, plain := theirs(tmp_path)) < BF16_ROUNDING
    rounds_inputs = format in ("w8a8fp8", INT8, MIXED)  # where a rounding can tip either way
    assert error(run(plain), before) < (0.05 if rounds_inputs else 0.015)
    again = ours(tmp_path)
    assert repr(again) == repr(model) and error(run(again), before) < 1e-3


def test_joined_layers_have_one_global_scale_and_lose_nothing(tmp_path):
    model = nl.quantize(original := dense(), "w4a16")
    tensors, again = load_file(export(model, tmp_path) / "model.safetensors"), ours(tmp_path)
    for family in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        ends = tuple(f"{name}.weight_global_scale" for name in family)
        scales = [float(one) for name, one in tensors.items() if name.endswith(ends)]
        assert scales == scales[:1] * len(family)
    for name in ("q_proj", "k_proj", "v_proj"):
        layers = (getattr(one.model.layers[0].self_attn, name) for one in (original, again))
        assert torch.equal(*(layer.decode(torch.float32) for layer in layers))


def test_a_scale_that_can_be_shared_costs_no_accuracy():
    weight, errors = 0.02 * torch.randn(256, 512), []
    for name in ("q_proj", "o_proj"):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(512, 256)})
        model[name].weight.data = weight.clone()
        errors.append(error(nl.quantize(model, "w4a16")[name].decode(), weight))
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


def test_layers_that_were_quantized_apart_are_rounded_again_with_a_warning(tmp_path):
    model = dense()
    for layer in model.model.layers[0].self_attn.children():
        nl.quantize(layer, "w4a16")
    with pytest.warns(UserWarning, match=r"moved the weights of .*q_proj.* by up to [1-5]\.\d%"):
        export(model, tmp_path)
    assert BF16_ROUNDING < weight_error(model, theirs(tmp_path)) < 0.06


def test_a_tied_table_is_written_decoded(tmp_path):
    dense(tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    config = NarrowlabConfig("w8a16", embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    with pytest.warns(UserWarning, match="written decoded.*lm_head, model.embed_tokens"):
        export(model, tmp_path)
    files = "config.json generation_config.json model.safetensors narrowlab_crc32.json"
    files += " tokenizer.json"
    assert sorted(file.name for file in tmp_path.iterdir()) == files.split()
    assert error(run(theirs(tmp_path)), run(model)) < 0.015
    again = ours(tmp_path)
    assert again.lm_head.weight is again.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (dense, "convrot8", r"no counterpart of convrot8; the nearest is convrot8\+rotation=1"),
        (dense, "codebook4", "no counterpart of codebook4; the nearest is int4g64"),
        (dense, "int8", "no counterpart of int8; the nearest is convrot8"),
        (dense, {"*": "w4a16", "v_proj": "w8a16"}, "one format.*k_proj is w4a16, v_proj is w8a16"),
        (dense, {"up_proj": "w4a16"}, "gate_proj is dense, up_proj is w4a16"),
        (llama, "int4g128", "cannot pad K = 64.*use int4g64"),
        (gpt2_with_head, "w8a16", "Conv1D"),
        (flux, "w8a16", "for transformers' models"),
    ],
)
def test_what_has_no_counterpart_is_refused(make, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(nl.quantize(make(), format), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_has_the_original_names_and_is_read_under_them(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision = CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32, patch_size=16)
    config = LlavaConfig(text_config=dense().config, vision_config=vision)
    model = nl.quantize(LlavaForConditionalGeneration(config).eval(), "w8a16")
    names = load_file(export(model, tmp_path) / "model.safetensors")
    assert "language_model.model.layers.0.mlp.up_proj.weight_packed" in names
    again = nl.load(LlavaForConditionalGeneration(AutoConfig.from_pretrained(tmp_path)), tmp_path)
    assert torch.equal(run(again.eval()), run(model))
    assert not hasattr(again.config, "quantization_config")  # which a later save would keep


def test_the_nearest_format_is_always_one_that_exports():
    reasons = filter(None, map(why_not_exported, BY_NAME.values()))
    assert {reason.split()[-1] for reason in reasons} <= set(EXPORTED)


def compressed_by_the_library(scheme, folder):
    """With scales that it computes from the ranges, as llm-compressor's plain rounding does."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = dense()
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["re:.*head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            ranges = groups.amin(-1), groups.amax(-1)
            layer.weight_scale.data = calculate_qparams(*ranges, layer.quantization_scheme.weights)[
                0
            ]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ({"num_bits": 4, "group_size": 32}, "int4g32"),
        ({"num_bits": 4, "strategy": "channel"}, "int4g128"),
        ({"num_bits": 8, "strategy": "channel"}, "w8a16"),
        ({"num_bits": 8, "type": "float"}, "w8a8fp8+activations=none"),
    ],
)
def test_we_read_what_the_library_writes(weights, format, tmp_path):
    model = ours(compressed_by_the_library({"targets": ["Linear"], "weights": weights}, tmp_path))
    assert [layer.format.name for layer in quantized_layers(model).values()] == [format] * 7
    assert weight_error(model, reference := theirs(tmp_path)) < BF16_ROUNDING
    assert error(run(model), run(reference)) < 0.015


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weights", {"symmetric": False}, "weights in asymmetric int8 by channel"),
        ("weights", {"strategy": "group", "group_size": 128}, "weights in int8 by group of 128"),
        ("weights", {"strategy": "block", "type": "float"}, "weights in float8 by block"),
        (
            "weights",
            {"strategy": "group", "group_size": 64, "actorder": "group"},
            "activation order",
        ),
        ("input_activations", {"strategy": "tensor", "dynamic": False}, "static inputs in int8"),
        (None, {"kv_cache_scheme": {"num_bits": 8}}, "KV cache"),
        (None, {"transform_config": {"config_groups": {"u": {}}}}, "rotates its layers"),
        (None, {"quant_method": "gptq"}, "config.json is gptq"),
        (None, {"config_groups": 3}, "config.json is damaged"),
    ],
)
def test_a_scheme_that_we_cannot_run_is_named(part, change, message, tmp_path):
    export(nl.quantize(dense(), INT8), tmp_path)
    edit(
        tmp_path,
        lambda all: (all["config_groups"]["group_0"][part] if part else all).update(change),
    )
    with pytest.raises(ValueError, match=message):
        nl.load(skeleton := dense(), tmp_path)
    assert not quantized_layers(skeleton)


def test_damaged_files_are_named(tmp_path):
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    shard = sorted(compressed_by_the_library(scheme, tmp_path).glob("*.safetensors"))[1]
    with pytest.raises(ValueError, match="another model"):
        nl.load(dense(hidden_size=64), tmp_path)
    tensors = load_file(shard)
    save_file({k: one * 1e-6 if "scale" in k else one for k, one in tensors.items()}, shard)
    with pytest.raises(ValueError, match="do not fit in fp16"):
        ours(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        ours(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        ours(tmp_path)


def test_a_broken_copy_of_an_export_is_refused(tmp_path):
    file = export(nl.quantize(dense(), "w8a16"), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    with pytest.raises(ValueError, match=r"model.safetensors does not match its checksum"):
        ours(tmp_path)


@torch.no_grad()
def logits(model):
    text = "Low-precision formats trade a little quality for a lot of memory, and often for speed."
    return model(**AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt")).logits


def expect_same_logits(model, folder):
    """No further from ours in fp32 than twice what bf16 does to our activations or our weights."""
    loaded = theirs(folder)
    weights, found = weight_error(model, loaded), logits(loaded)
    narrow, decoded = logits(model), logits(nl.dequantize(copy.deepcopy(model)))
    exact = logits(torch.nn.Module.float(model))  # transformers refuses the cast, which ours take
    rounding = [error(narrow, exact)]
    if all(layer.format.operand_bits == 16 for layer in quantized_layers(model).values()):
        rounding.append(error(decoded, exact))
    print(f"weights {weights:.4f}, logits {error(found, exact):.4f}, bf16 alone {rounding}")
    assert weights < BF16_ROUNDING and error(found, exact) < 2 * max(rounding)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:sharing")
@pytest.mark.parametrize("format", ["w4a16", "w8a16", "int4g64", "w8a8fp8", INT8, MIXED], ids=str)
def test_an_exported_smollm(format, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM, quantization_config=NarrowlabConfig(format)
    )
    expect_same_logits(model, export(model, tmp_path))


@pytest.mark.slow
def test_smollm_from_llm_compressor(tmp_path):
    """It pins another transformers, so `pip install --target DIR llmcompressor` keeps it apart."""
    if not (packages := os.environ.get("LLM_COMPRESSOR")):
        pytest.skip("set LLM_COMPRESSOR to the folder that llmcompressor is installed in")
    command = [sys.executable, ROOT / "tests/integrations/run_llm_compressor.py", SMOLLM, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 5
    for folder in folders:
        print(folder.name, end=": ")
        model = ours(folder)
        assert len(quantized_layers(model)) == 210
        expect_same_logits(model, folder)
