"""ComfyUI's layout, against the encoders and decoders of comfy-kitchen."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import narrowlab as nl
from narrowlab.bench.layers import frozen_linear
from support import dense, error, quantized, tokens

kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
kitchen_w4a4 = pytest.importorskip("comfy_kitchen.backends.eager.convrot_w4a4")

pytestmark = pytest.mark.filterwarnings("ignore:the names in this file")
N, K = 37, 512
WEIGHT = 0.02 * torch.randn(N, K, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "comfy.safetensors"


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def skeleton(k=K):
    return nn.ModuleDict({"proj": nn.Linear(k, N, bias=False, device="meta")})


def read(path, entries, metadata=None, **model_level):
    entries = {f"proj.{key}": tensor.contiguous() for key, tensor in entries.items()}
    save_file(entries | model_level, path, metadata)
    return nl.load(skeleton(), path)["proj"]


def kitchen_decodes(entries):
    fields = json.loads(bytes(entries["comfy_quant"].tolist()))
    weight, scale = entries["weight"], entries["weight_scale"]
    if fields["format"] == "nvfp4":
        return kitchen.dequantize_nvfp4(weight, entries["weight_scale_2"], scale, torch.float32)[:N]
    if fields["format"] == "convrot_w4a4":
        return kitchen_w4a4.dequantize_convrot_w4a4_weight(
            weight, scale, fields["convrot_groupsize"]
        )
    if fields.get("convrot"):
        return kitchen.dequantize_int8_convrot_weight(weight, scale, fields["convrot_groupsize"])
    if fields["format"] == "int8_tensorwise":
        return kitchen.dequantize_int8_simple(weight, scale)
    return kitchen.dequantize_per_tensor_fp8(weight, scale, torch.float32)


def kitchen_encodes(format, **fields):
    amax, block = WEIGHT.abs().max(), fields.get("convrot_groupsize")
    extra = {}
    if format == "nvfp4":
        extra["weight_scale_2"] = amax / 2688
        weight, scale = kitchen.quantize_nvfp4(WEIGHT, amax / 2688, pad_16x=True)
    elif format == "convrot_w4a4":
        weight, scale = kitchen_w4a4.quantize_convrot_w4a4_weight(WEIGHT, block)
    elif fields.get("convrot"):
        weight, scale = kitchen.quantize_int8_convrot_weight(WEIGHT, block)
    elif format == "int8_tensorwise":
        weight, scale = kitchen.quantize_int8_tensorwise(WEIGHT)
    else:
        scale = amax / 448
        weight = kitchen.quantize_per_tensor_fp8(WEIGHT, scale, getattr(torch, format))
    return extra | {
        "weight": weight,
        "weight_scale": scale,
        "comfy_quant": marker(format=format, **fields),
    }


@pytest.mark.parametrize(
    ("name", "k"),
    [("convrot8", 512), ("convrot8", 192), ("convrotint3", 512), ("convrotbitnet", 512),
     ("convrotint8", 512), ("convrotcomfyw4a4", 512), ("w4a4", 96), ("w4a16", 512), ("w8a16", 96)],
)  # fmt: skip
def test_kitchen_decodes_what_we_export(name, k, path):
    layer = quantized(dense(k, N, dtype=torch.float32), name)
    nl.save(layer, path, layout="comfy")
    assert error(kitchen_decodes(load_file(path)), layer.weight) < 1e-6
    x = tokens(5, k, dtype=torch.float32)
    assert error(nl.load(nn.Linear(k, N, device="meta"), path)(x), layer(x)) < 1e-6


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}, "convrot8"),
        (
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64},
            "convrot8+rotation=64",
        ),
        ({"format": "int8_tensorwise"}, "convrot8+rotation=1"),
        ({"format": "convrot_w4a4", "convrot_groupsize": 256}, "convrotcomfyw4a4"),
        (
            {"format": "convrot_w4a4", "convrot_groupsize": 64, "linear_dtype": "int8"},
            "convrotcomfyw4a4+rotation=64+activations=int8",
        ),
        ({"format": "nvfp4"}, "w4a4"),
        ({"format": "float8_e4m3fn"}, "w8a8fp8"),
        (
            {"format": "float8_e4m3fn", "full_precision_matrix_mult": True},
            "w8a8fp8+activations=none",
        ),
        ({"format": "float8_e5m2"}, "comfy_e5m2"),
    ],
)
def test_we_read_what_kitchen_encodes_and_write_it_back(fields, name, path):
    entries = kitchen_encodes(**fields)
    layer, expected = read(path, entries), kitchen_decodes(entries)
    assert layer.format.name == name and error(layer.weight, expected) < 1e-6
    x = tokens(16, K, dtype=torch.float32)
    assert error(layer(x), x @ expected.T) < (0.15 if layer.format.activations else 1e-6)
    nl.save(layer, path)
    nl.save(nl.load(skeleton()["proj"], path), path, layout="comfy")
    assert error(kitchen_decodes(load_file(path)), expected) < 1e-6


def test_markers_may_be_nested_in_the_header_and_under_the_model_prefix(path):
    entries = kitchen_encodes("int8_tensorwise", convrot=True, convrot_groupsize=64)
    expected, stem = kitchen_decodes(entries), "model.diffusion_model.proj"
    fields = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    header = json.dumps({"format_version": "1.0", "layers": {stem: fields}})
    tensors = {f"{stem}.{key}": entries[key] for key in ("weight", "weight_scale")}
    assert (
        error(read(path, {}, {"_quantization_metadata": header}, **tensors).weight, expected) < 1e-6
    )


def test_legacy_fp8_stored_as_bytes(path):
    entries = kitchen_encodes("float8_e4m3fn")
    legacy = {
        "weight": entries["weight"].view(torch.uint8),
        "scale_weight": entries["weight_scale"],
        "scale_input": torch.tensor(0.5),
    }
    layer = read(path, legacy, scaled_fp8=torch.empty(0, dtype=torch.float8_e4m3fn))
    assert error(layer.weight, kitchen_decodes(entries)) < 1e-6
    nl.save(layer, path, layout="comfy")
    assert load_file(path)["input_scale"] == 0.5


@pytest.mark.parametrize(("elements", "exact"), [(0, False), (1, False), (2, True)])
def test_a_legacy_marker_of_two_elements_leaves_activations_alone(path, elements, exact):
    entries, x = kitchen_encodes("float8_e4m3fn"), torch.randn(8, K)
    legacy = {"weight": entries["weight"], "scale_weight": entries["weight_scale"]}
    layer = read(path, legacy, scaled_fp8=torch.zeros(elements).to(torch.float8_e4m3fn))
    assert (error(layer(x), x @ kitchen_decodes(entries).T) < 1e-6) == exact


@pytest.mark.parametrize("k", [80, 512])
@pytest.mark.parametrize("rotation", [1, 4, 16, 64])
def test_four_bit_integers_are_written_only_if_kitchen_runs_them(path, rotation, k):
    layer = quantized(
        dense(k, N, False, dtype=torch.float32), f"convrotcomfyw4a4+rotation={rotation}"
    )
    if (rotation, k) == (64, 80):
        with pytest.warns(UserWarning, match="written decoded, since ComfyUI does not pad K"):
            nl.save(layer, path, layout="comfy")
        assert torch.equal(load_file(path)["weight"], layer.weight)
    elif rotation < 16 or k % 64:
        with pytest.raises(ValueError, match="comfy-kitchen runs convrot_w4a4 only"):
            nl.save(layer, path, layout="comfy")
        assert not path.exists()
    else:
        nl.save(layer, path, layout="comfy")
        entries, x = load_file(path), torch.randn(8, k)
        stored = entries["weight"], entries["weight_scale"], None, rotation
        assert error(kitchen_w4a4.convrot_w4a4_linear(x, *stored), layer(x)) < 0.02


@pytest.mark.parametrize("format", ["nvfp4", "int8_tensorwise"])
def test_a_file_with_an_odd_k_is_read(path, format, monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHT", WEIGHT[:, :100].contiguous())
    entries, x = kitchen_encodes(format), torch.randn(8, 100)
    save_file({f"proj.{key}": one.contiguous() for key, one in entries.items()}, path)
    model, expected = nl.load(skeleton(100), path), kitchen_decodes(entries)[:, :100]
    nl.save(model, path)
    for layer in (model["proj"], nl.load(skeleton(100), path)["proj"]):
        assert error(layer.weight, expected) < 1e-6 and error(layer(x), x @ expected.T) < 0.15


def test_pre_quant_scale_multiplies_the_input(path):
    entries, gains = kitchen_encodes("nvfp4"), torch.rand(K) + 0.5
    plain, scaled = read(path, entries), read(path, entries | {"pre_quant_scale": gains})
    x = tokens(4, K, dtype=torch.float32).requires_grad_()
    ys = scaled(x), plain(x * gains)
    assert torch.equal(*ys) and error(scaled.weight, plain.weight * gains) < 1e-6
    assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in ys)) < 1e-6


def test_entries_match_upstream(golden, path):
    vectors = golden("convrot")
    layer = quantized(frozen_linear(vectors["weight"], vectors["bias"]), "convrotcomfyw4a4")
    nl.save(layer, path, layout="comfy")
    for key, tensor in load_file(path).items():
        torch.testing.assert_close(tensor, vectors[f"comfy_w4a4.{key}"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["convrot4", "w8a8fp8"])
def test_a_format_that_comfy_lacks_is_refused(name, path):
    with pytest.raises(ValueError, match=r"cannot write the layer for ComfyUI: .*convrot8"):
        nl.save(quantized(dense(), name), path, layout="comfy")
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"comfy_quant": marker(format="mxfp8")}, "mxfp8"),
        ({"comfy_quant": torch.tensor([123], dtype=torch.uint8)}, "markers are damaged"),
        ({"weight": torch.zeros(N, 16, dtype=torch.int8)}, "another model"),
        ({"weight_scale": torch.ones(3)}, "3 values instead of 37"),
    ],
)
def test_a_bad_file_is_named(path, change, message):
    with pytest.raises(ValueError, match=f"comfy.safetensors: .*{message}"):
        read(path, kitchen_encodes("int8_tensorwise") | change)
