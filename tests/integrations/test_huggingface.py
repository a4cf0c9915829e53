"""transformers, diffusers and accelerate see a quantized weight as the frozen one that it is."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from accelerate import cpu_offload
from safetensors.torch import load_file
from torch import nn

import narrowlab as nl
from hub_support import BACKENDS, IDS, flux, flux_pipeline, gpt2, llama, run_flux
from narrowlab.nn.quantized import Quantized
from support import error, quantized, same_state

backends = pytest.mark.parametrize("format", BACKENDS)


@pytest.mark.parametrize("format", [*BACKENDS, "codebook3", "convrotbitnet"])
@pytest.mark.parametrize("make", [llama, flux])
def test_num_parameters_is_that_of_the_dense_model(make, format):
    dense = make()
    model = quantized(dense, format)
    for one in (model, copy.deepcopy(model)):
        assert one.num_parameters() == dense.num_parameters()
    trainable = sum(one.numel() for one in model.parameters() if one.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable < dense.num_parameters() / 4


def test_a_model_is_freed_at_once_and_its_copies_stand_alone():
    model = nl.quantize(llama(), "w4a16")
    count, twin = model.num_parameters(), pickle.loads(pickle.dumps(model))
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None and twin.num_parameters() == count
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["convrot8", "codebook4"])
def test_a_models_dtype_is_not_that_of_its_codes_or_scales(format):
    model = flux().half()
    model.time_text_embed.timestep_embedder.linear_1.bias = None  # it comes first
    nl.quantize(model, format)
    assert model.dtype == next(model.parameters()).dtype == torch.float16
    assert model.bfloat16().dtype == torch.bfloat16


def test_a_replica_of_data_parallel_runs():
    layer, x = nl.quantize(nn.Linear(64, 8), "convrot8"), torch.randn(2, 64)
    replica = layer._replicate_for_data_parallel()  # and then as `replicate` does, between GPUs
    for name, one in layer.named_parameters():
        setattr(replica, name, one.detach())
    assert torch.equal(replica(x), layer(x))


def test_unfreezing_a_model_says_what_stays_frozen():
    model = copy.deepcopy(nl.quantize(llama(), "w4a16"))
    with pytest.warns(UserWarning, match="stay frozen.*nl.dequantize"):
        model.requires_grad_()
    assert model.model.norm.weight.requires_grad
    assert not any(one.requires_grad for one in model.lm_head.tensors.values())


@pytest.mark.parametrize("format", ["convrot8", "w4a16", "codebook4", "int8"])
def test_sequential_offload_takes_everything_off_the_device(format, monkeypatch):
    # diffusers asks for "cpu:0", on which accelerate cannot run a dense model either.
    monkeypatch.setattr("accelerate.cpu_offload", lambda one, _, **rest: cpu_offload(one, **rest))
    model = nl.quantize(flux(), format)
    expected = run_flux(model)
    flux_pipeline(model).enable_sequential_cpu_offload(device="cpu")
    assert torch.equal(run_flux(model), expected)
    assert all(one.is_meta for one in (*model.parameters(), *model.buffers()))


@pytest.mark.gpu
@backends
@pytest.mark.parametrize("way", ["enable_sequential_cpu_offload", "enable_model_cpu_offload"])
def test_an_offloaded_model_runs_on_the_gpu(format, way):
    dense = flux(heads=4)
    model = quantized(dense, format)
    getattr(flux_pipeline(model), way)()
    assert not any(one.is_cuda for one in model.parameters())
    assert error(run_flux(model, "cuda"), run_flux(dense)) < (0.15 if format == "w4a16" else 0.03)


@pytest.mark.parametrize("format", ["convrot8", "w4a16", "codebook4"])
@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offload(format, kind, device):
    model = nl.quantize(flux(), format)
    expected = run_flux(model)
    model.enable_group_offload(device, offload_type=kind, num_blocks_per_group=1)
    assert error(run_flux(model, device), expected) < 0.01


@backends
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_an_offloaded_convolution_fetches_its_filters(format, offload_buffers, bias, device):
    model = nl.quantize(nn.Sequential(nn.Conv2d(16, 32, 3, bias=bias)), format, convolutions=True)
    expected = model(x := torch.randn(1, 16, 5, 5))
    cpu_offload(model, device, offload_buffers=offload_buffers)
    assert error(model(x.to(device)), expected) < 0.002  # a GPU convolves in TF32


def test_an_offloaded_weight_can_be_read_but_not_written():
    model = nl.quantize(nn.TransformerEncoderLayer(64, 2, 64, dropout=0, bias=False), "convrot8")
    expected, weight = model(x := torch.randn(5, 64)), model.linear1.weight.clone()
    cpu_offload(model)  # its attention reads the weight of out_proj, and never calls it
    assert torch.equal(model(x), expected) and torch.equal(model.linear1.weight, weight)
    with pytest.raises(RuntimeError, match="offloaded"):
        model.linear1.weight = 2 * weight


def flux_lora(model, narrower=0):
    layers = (
        "transformer_blocks.0.attn.to_q",
        "single_transformer_blocks.0.proj_out",
        "x_embedder",
    )
    generator, state = torch.Generator().manual_seed(0), {}
    for name in layers:
        n, k = model.get_submodule(name).weight.shape
        for part, shape in (("A", (4, k - narrower)), ("B", (n, 4))):
            values = 0.2 * torch.randn(shape, generator=generator)
            state[f"transformer.{name}.lora_{part}.weight"] = values
    return state


@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
@backends
@pytest.mark.parametrize("narrower", [0, 16])  # diffusers pads such an adapter to the layer's K
def test_flux_loads_fuses_and_unloads_a_lora(format, narrower):
    dense, tolerance = flux(), 0.15 if format == "w4a16" else 0.02
    model = quantized(dense, format)
    base, pipelines = run_flux(model), [flux_pipeline(one) for one in (dense, model)]
    for pipeline in pipelines:
        pipeline.load_lora_weights(flux_lora(dense, narrower))
    assert (
        error(base, run_flux(dense)) > 3 * tolerance > 3 * error(run_flux(model), run_flux(dense))
    )
    pipeline.fuse_lora()
    assert error(run_flux(model), run_flux(dense)) < 1.5 * tolerance
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    assert torch.equal(run_flux(model), base)


class TestFusedProjections:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("format", ["convrot8", "w8a16", "convrotint4", "codebook4", "qint8"])
    def test_they_stay_quantized_and_give_the_same_result(self, format):
        model = nl.quantize(flux(), format)
        expected = run_flux(model)
        model.fuse_qkv_projections()
        attention = model.transformer_blocks[0].attn
        assert attention.to_qkv.format.name == attention.to_added_qkv.format.name == format
        assert error(run_flux(model), expected) < 1e-3
        model.unfuse_qkv_projections()
        assert torch.equal(run_flux(model), expected)

    def test_one_scale_for_three_layers_is_measured(self):
        model = flux()
        model.transformer_blocks[0].attn.to_k.weight.data *= 1.3
        with pytest.warns(UserWarning, match=r"w4a16 moved their weights by [1-4]%.*before nl\."):
            nl.quantize(model, "w4a16").fuse_qkv_projections()

    def test_parts_in_different_formats_are_named(self):
        model = nl.quantize(flux(), "convrot8", exclude="to_k")
        with pytest.warns(UserWarning, match="to_qkv is dense"):
            model.fuse_qkv_projections()

    def test_an_adapter_is_not_dropped(self):
        model = nl.quantize(flux(), "convrot8")
        flux_pipeline(model).load_lora_weights(flux_lora(model))
        with pytest.raises(ValueError, match="merge it before fusing"):
            model.fuse_qkv_projections()
        assert not any(name.endswith("qkv") for name, _ in model.named_modules())
        nl.merge_lora(model).fuse_qkv_projections()
        twin = copy.deepcopy(model)
        twin.unfuse_qkv_projections()
        flux_pipeline(twin).load_lora_weights(flux_lora(model))
        with pytest.warns(UserWarning, match="so they are unfused again"):
            flux_pipeline(model).load_lora_weights(flux_lora(model))
        assert error(run_flux(model), run_flux(twin)) < 1e-3

    @pytest.mark.parametrize("unfuse_first", [False, True])
    def test_a_unet_takes_an_adapter_after_fusing(self, unfuse_first):
        from diffusers import UNet2DConditionModel
        from peft import LoraConfig

        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [32], "cross_attention_dim": 32, "layers_per_block": 1}
        model = nl.quantize(UNet2DConditionModel(**blocks, **sizes).eval(), "convrot8")
        twin, inputs = copy.deepcopy(model), (torch.randn(1, 4, 8, 8), 1, torch.randn(1, 4, 32))
        model.fuse_qkv_projections()
        assert error(model(*inputs).sample, before := twin(*inputs).sample) < 1e-4
        if unfuse_first:
            model.unfuse_qkv_projections()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for one in (model, twin):
                torch.manual_seed(0)
                one.add_adapter(LoraConfig(target_modules=["to_v"], init_lora_weights=False))
        assert any("unfused again" in str(one.message) for one in caught) != unfuse_first
        assert error(model(*inputs).sample, twin(*inputs).sample) < 1e-4
        assert error(before, twin(*inputs).sample) > 0.01


class TestPretrained:
    @pytest.mark.parametrize("format", ["convrot8", "w4a16", "qint8"])
    @pytest.mark.parametrize("make", [llama, flux])
    def test_its_file_is_the_state_dict(self, make, format, tmp_path):
        model = nl.quantize(make(), format)
        model.save_pretrained(tmp_path)
        assert same_state(type(model).from_pretrained(tmp_path), model)
        other = nl.quantize(make(), format)
        other.load_state_dict(load_file(next(tmp_path.glob("*.safetensors"))))
        assert same_state(other, model)

    def test_a_pipeline_passes_its_options_on(self, tmp_path):
        flux_pipeline(nl.quantize(flux(), "convrot8")).save_pretrained(tmp_path, variant="q")
        assert list(tmp_path.glob("transformer/*.q.safetensors"))

    @pytest.mark.parametrize("make", [llama, flux])
    def test_a_file_of_ours_is_never_taken_for_a_dense_one(self, make, tmp_path):
        model = make()
        model.save_pretrained(tmp_path)
        nl.save(nl.quantize(model, "convrot8"), next(tmp_path.glob("*.safetensors")))
        with pytest.raises((RuntimeError, ValueError), match=r"mismatch|expected shape"):
            type(model).from_pretrained(tmp_path)
        with pytest.raises(RuntimeError, match="size mismatch"):
            make().load_state_dict(model.state_dict(), strict=False)

    @backends
    @pytest.mark.parametrize("make", [gpt2, flux])
    def test_a_dequantized_model_is_an_ordinary_one(self, make, format, tmp_path):
        dense = make()
        run = run_flux if make is flux else lambda model: model(IDS).last_hidden_state
        model = quantized(dense, format)
        model.save_pretrained(tmp_path)
        assert nl.dequantize(model) is model and repr(model) == repr(dense)
        assert b"narrowlab" not in pickle.dumps(model)
        model.save_pretrained(tmp_path)
        assert torch.equal(run(type(model).from_pretrained(tmp_path)), run(model))
        assert 0 < error(run(model), run(dense)) < (0.15 if format == "w4a16" else 0.02)


@backends
def test_conv1d_is_converted_and_tied_weights_are_listed(format):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel(gpt2().config)
    assert (nl.plan(model, format).status == "converted").sum() == 4
    with pytest.warns(UserWarning, match=r"lm_head \(its weight is tied to transformer.wte"):
        nl.quantize(model, format)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_dense_state_dict_of_gpt2_is_not_transposed():
    dense, model = gpt2(), nl.quantize(gpt2(), "convrot8")
    for _ in range(2):  # the second changes nothing, and that is no loss to warn of
        with warnings.catch_warnings(action="error"):
            model.load_state_dict(dense.state_dict())
    assert same_state(model, quantized(dense, "convrot8"))


@pytest.mark.parametrize("bias", [False, True])
def test_falcon_is_converted(bias):
    from transformers import FalconConfig, FalconModel

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 48}
    dense = FalconModel(FalconConfig(**sizes, bias=bias)).eval()
    for name, one in dense.named_parameters():
        if "bias" in name:
            one.data.normal_(0, 0.1)
    model = quantized(dense, "convrot8")
    assert sum(isinstance(one, Quantized) for one in model.modules()) == 4
    assert 0 < error(model(IDS).last_hidden_state, dense(IDS).last_hidden_state) < 0.02
