"""ComfyUI's names. diffusers reads the same files, so its converters say what each tensor is."""

import copy
import json
import re
import warnings

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file
from torch import nn

import narrowlab as nl
import zimage_support
from hub_support import flux, run_flux
from narrowlab.integrations.comfy import names
from narrowlab.nn.quantized import Quantized
from support import dense, error, quantized, same_state

kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")


def qwen(**options):
    sizes = {"attention_head_dim": 64, "num_attention_heads": 1, "joint_attention_dim": 64}
    return diffusers.QwenImageTransformer2DModel(
        num_layers=1, axes_dims_rope=(16, 24, 24), **sizes, **options
    )


def wan():
    sizes = {"attention_head_dim": 64, "text_dim": 64, "freq_dim": 64, "ffn_dim": 128}
    image = {"image_dim": 64, "added_kv_proj_dim": 64, "pos_embed_seq_len": 4}
    return diffusers.WanTransformer3DModel(num_attention_heads=1, num_layers=1, **sizes, **image)


def from_flux(tensors):
    """diffusers splits `linear1` at FLUX.1's real width, so that is done here."""
    parts = {}
    for key in ("weight", "bias"):
        joined = tensors[name := f"single_blocks.0.linear1.{key}"]
        tensors[name] = torch.empty(7 * 3072, 0)
        layers = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
        for layer, part in zip(layers, joined.split([64, 64, 64, 256]), strict=True):
            parts[f"single_transformer_blocks.0.{layer}.{key}"] = part
    converted = converters.convert_flux_transformer_checkpoint_to_diffusers(tensors)
    assert not tensors
    return converted | parts


def from_wan(tensors):
    positions = {"condition_embedder.image_embedder.pos_embed": tensors.pop("img_emb.emb_pos")}
    return converters.convert_wan_transformer_to_diffusers(tensors) | positions


MODELS = {  # each with its converter, and the names by which ComfyUI recognises it
    "z-image": (
        lambda: zimage_support.transformer(n_layers=1),
        converters.convert_z_image_transformer_checkpoint_to_diffusers,
        ["cap_embedder.1.weight", "noise_refiner.0.attention.k_norm.weight", "cap_pad_token"],
    ),
    "flux": (
        lambda: flux(guidance_embeds=True),
        from_flux,
        ["double_blocks.0.img_attn.norm.key_norm.scale", "img_in.weight"],
    ),
    "qwen-image": (qwen, dict, ["txt_norm.weight", "img_in.weight"]),
    "wan": (wan, from_wan, ["head.modulation", "head.head.weight", "img_emb.proj.0.bias"]),
}


def randomized(model):
    for one in model.parameters():
        one.data.add_(0.05 * torch.randn_like(one))
    return model.eval()


def decoded_by_kitchen(tensors):
    tensors = dict(tensors)
    for path in [name.removesuffix(".comfy_quant") for name in tensors if "comfy_quant" in name]:
        fields = json.loads(bytes(tensors.pop(f"{path}.comfy_quant").tolist()))
        codes, scale = tensors[f"{path}.weight"], tensors.pop(f"{path}.weight_scale")
        if fields["format"] == "nvfp4":
            whole = tensors.pop(f"{path}.weight_scale_2")
            weight = kitchen.dequantize_nvfp4(codes, whole, scale, torch.float32)
        else:
            weight = kitchen.dequantize_int8_convrot_weight(
                codes, scale, fields["convrot_groupsize"]
            )
        tensors[f"{path}.weight"] = weight
    return tensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "comfy.safetensors"


def saved(model, path):
    """The file's tensors, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        nl.save(model, path, layout="comfy")
    return load_file(path), "\n".join(str(one.message) for one in caught)


@pytest.mark.parametrize(("format", "tolerance"), [("convrotint5", 1e-6), ("w4a16", 0.05)])
@pytest.mark.parametrize("kind", MODELS)
def test_the_file_holds_the_model_under_comfyuis_names(kind, format, tolerance, path):
    make, convert, landmarks = MODELS[kind]
    model = nl.quantize(randomized(make()), format)
    tensors, notes = saved(model, path)
    assert set(landmarks) <= tensors.keys() and (notes == "" or format == "w4a16")
    expected = nl.dequantize(copy.deepcopy(model)).state_dict()
    loaded = nl.load(make(), path)
    assert sum(isinstance(one, Quantized) for one in loaded.modules()) > 10
    for found in (convert(decoded_by_kitchen(tensors)), nl.dequantize(loaded).state_dict()):
        assert found.keys() == expected.keys()
        assert all(error(found[key], expected[key]) < tolerance for key in expected)


def test_what_is_not_exact_or_not_quantized_is_said(path):
    model = nl.quantize(flux(), "w4a4", exclude="add_k_proj")
    model.transformer_blocks[0].attn.to_k.weight.data *= 1.3
    tensors, notes = saved(model, path)
    assert re.search(r"one tensor scale for Q, K and V.* by up to [1-3]\.\d%", notes)
    assert "double_blocks.0.txt_attn.qkv written decoded, since ComfyUI joins" in notes
    assert "img_in, txt_in, vector_in.in_layer written decoded" in notes
    assert tensors["img_in.weight"].shape == tensors["txt_in.weight"].shape == (64, 64)
    again = nl.load(flux(), path)
    rewritten, notes = saved(again, path.with_name("again.safetensors"))
    assert notes == "" and rewritten.keys() == tensors.keys()
    assert all(error(rewritten[key].float(), one.float()) == 0 for key, one in tensors.items())


def test_fused_projections_are_written_once_and_adapters_are_refused(path):
    from peft import LoraConfig

    model = nl.quantize(flux(), "convrot8")
    keys = saved(model, path)[0].keys()
    model.fuse_qkv_projections()
    assert saved(model, path)[0].keys() == keys
    model.add_adapter(LoraConfig(target_modules=["proj_mlp"]))
    with pytest.raises(ValueError, match="merge_lora before saving"):
        nl.save(model, path, layout="comfy")


def test_other_spellings_are_read(path, monkeypatch):
    model = nl.quantize(randomized(flux()), "convrot8")
    tensors = saved(model, path)[0]
    newer = {
        key.replace("_norm.scale", "_norm.weight"): one.clone() for key, one in tensors.items()
    }
    save_file({f"model.diffusion_model.{key}": one for key, one in newer.items()}, path)
    assert same_state(nl.load(flux(), path), model)
    with monkeypatch.context() as patch:  # as the first release wrote it
        patch.delitem(names.BY_CLASS, "FluxTransformer2DModel")
        assert "x_embedder.weight" in saved(model, path)[0]
    assert torch.equal(run_flux(nl.load(flux(), path)), run_flux(model))


def test_a_file_of_another_size_is_named(path):
    nl.save(nl.quantize(flux(), "convrot8", include="ff"), path, layout="comfy")
    with pytest.raises(ValueError, match="for another model"):
        nl.load(flux(heads=2), path)


def test_qwens_editing_option_is_flagged(path):
    assert "__index_timestep_zero__" not in saved(nl.quantize(qwen(), "w8a16"), path)[0]
    model = nl.quantize(qwen(zero_cond_t=True), "convrot8")
    assert "__index_timestep_zero__" in saved(model, path)[0]
    assert same_state(nl.load(qwen(zero_cond_t=True), path), model)


def test_another_architecture_keeps_its_names_and_says_so(path):
    tensors, notes = saved(quantized(nn.Sequential(dense()), "convrot8"), path)
    assert "0.comfy_quant" in tensors and "names in this file are Sequential's own" in notes
