"""`from_pretrained` quantizes as it reads, and gives back what `save_pretrained` was given."""

import copy
import json
import os
import pickle
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import narrowlab as nl
from hub_support import IDS, MODELS, flux, flux_pipeline, run
from narrowlab.convert.recipe import Recipe
from narrowlab.formats.registry import resolve
from narrowlab.integrations.diffusers import NarrowlabConfig as DiffusersConfig
from narrowlab.integrations.transformers import NarrowlabConfig
from narrowlab.nn.owner import quantized_layers, tied_layers
from narrowlab.nn.quantized import encode
from narrowlab.nn.storage import resident_bytes
from support import ROOT, RowInt8, error, same_state

pytestmark = pytest.mark.filterwarnings("ignore:left unquantized")
OURS = ["convrot8", "convrotint3", "w4a16", "int4g32", "codebook4", "w8a8fp8"]
FAMILIES = [*OURS, "int8", "qint8"]
both = pytest.mark.parametrize("kind", ["llama", "flux"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each dense model's class and folder."""
    folder, found = tmp_path_factory.mktemp("dense"), {}
    for kind, make in MODELS.items():
        torch.manual_seed(0)
        (model := make()).save_pretrained(folder / kind)
        found[kind] = type(model), folder / kind
    return found


@pytest.fixture
def load(saved):
    def load(kind, *asked, folder=None, options=None, dtype=torch.bfloat16, **named):
        config = DiffusersConfig if kind == "flux" else NarrowlabConfig
        if asked:
            named["quantization_config"] = config(*asked, **options or {})
        return saved[kind][0].from_pretrained(folder or saved[kind][1], dtype=dtype, **named)

    return load


def formats(model):
    return {name: layer.format.name for name, layer in quantized_layers(model).items()}


def is_same(one, other):
    return formats(one) == formats(other) and torch.equal(run(one), run(other))


class TestQuantizingWhileLoading:
    @pytest.mark.parametrize("embeddings", [False, True])
    @pytest.mark.parametrize("kind", MODELS)
    def test_it_gives_what_quantize_gives(self, load, kind, embeddings):
        options = {"embeddings": embeddings}
        model, report = load(kind, "w4a16", options=options, output_loading_info=True)
        expected = nl.quantize(load(kind), "w4a16", **options)
        assert same_state(model, expected) and is_same(model, expected)
        assert not any(report.values())
        assert model.num_parameters() == load(kind).num_parameters()
        assert model.get_memory_footprint() == resident_bytes(expected)
        trained = [
            {name for name, one in each.named_parameters() if one.requires_grad}
            for each in (model, expected)
        ]
        assert trained[0] == trained[1]

    @pytest.mark.parametrize("format", [*OURS, "w4a4", "convrot4"])
    def test_slices_of_a_large_weight_give_the_same_bits(self, format, device, monkeypatch):
        monkeypatch.setattr("narrowlab.nn.slices.LEAST", 1)
        weight = torch.randn(130, 250, device=device).bfloat16()
        whole, sliced = (encode(resolve(format), weight, sliced=way) for way in (False, True))
        # A GPU orders its sums by the number of rows, which moves a searched scale's last bit.
        torch.testing.assert_close(sliced, whole, rtol=2**-21 * weight.is_cuda, atol=0)

    @pytest.mark.slow
    @pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
    def test_the_peak_is_the_quantized_size_and_two_dense_layers(self, saved, tmp_path):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
        for blocks in (2, 22):
            config = transformers.LlamaConfig(**sizes, num_hidden_layers=blocks, vocab_size=2048)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(tmp_path / str(blocks))
        script = ROOT / "tests" / "integrations" / "peak_of_loading.py"
        command = [
            sys.executable,
            script,
            "convrot8,w4a16,convrot4",
            saved["llama"][1],
            *tmp_path.iterdir(),
        ]
        returning = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory leaves at once
        lines = subprocess.check_output(command, env=returning, text=True).splitlines()
        print(*lines, sep="\n")
        assert len(lines) == 6
        for _, _, peak, size in map(str.split, lines):
            assert 0.9 * int(size) < int(peak) < int(size) + 2 * (4096 * 1024 * 2), lines

    def test_a_mapping_a_recipe_and_patterns(self, load, tmp_path):
        mapping, options = {"*": "convrot8", "mlp": "W4A16"}, {"exclude": "o_proj"}
        expected = nl.quantize(load("llama"), mapping, **options)
        assert is_same(load("llama", mapping, options=options), expected)
        Recipe(layers=formats(expected)).write(path := tmp_path / "recipe.json")
        assert is_same(load("llama", path), expected)
        for config in (NarrowlabConfig(mapping, **options), DiffusersConfig(path)):
            assert type(config).from_dict(json.loads(config.to_json_string())) == config

    def test_bad_requests_are_named(self, load):
        with pytest.raises(ValueError, match="did you mean 'w4a16'"):
            NarrowlabConfig("w4a61")
        with pytest.raises(ValueError, match="no layer can be converted"):
            load("llama", "w4a16", options={"min_features": 4096})

    @both
    def test_a_bad_weight_is_named(self, load, kind, tmp_path):
        model = load(kind)
        name = "x_embedder" if kind == "flux" else "lm_head"
        model.get_submodule(name).weight.data[0, 0] = torch.nan
        model.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=f"{name} holds NaN"):
            load(kind, "convrot8", folder=tmp_path)

    def test_a_new_head_stays_dense_and_trains(self, saved):
        model = transformers.LlamaForSequenceClassification.from_pretrained(
            saved["llama"][1], quantization_config=NarrowlabConfig("convrot8")
        )
        assert len(formats(model)) == 7 and model.score.weight.requires_grad
        assert 0.01 < model.score.weight.std() < 0.03

    def test_a_head_with_values_of_its_own_is_not_tied(self, load, tmp_path):
        dense = load("tied")
        dense.lm_head.weight = torch.nn.Parameter(dense.lm_head.weight.flip(0))
        dense.save_pretrained(tmp_path / "dense")
        model = load("tied", "w8a16", options={"embeddings": True}, folder=tmp_path / "dense")
        assert error(run(model), run(dense)) < 0.03
        model.save_pretrained(tmp_path / "narrow")
        assert is_same(load("tied", folder=tmp_path / "narrow"), model)

    @both
    def test_a_device_map_counts_quantized_bytes(self, load, kind):
        room = {"cpu": int(0.6 * load(kind).get_memory_footprint())}
        model = load(kind, "w4a16", device_map="auto", max_memory=room)
        assert is_same(model, load(kind, "w4a16"))
        with pytest.raises(ValueError, match="straight to the disk"):
            load(kind, "w4a16", device_map="auto", max_memory={"cpu": room["cpu"] // 4})

    def test_modules_kept_in_fp32(self, load, tmp_path, monkeypatch):
        monkeypatch.setattr(type(flux()), "_keep_in_fp32_modules", ["x_embedder"])
        for kind, name in (
            ("t5", "encoder.block.0.layer.1.DenseReluDense.wo"),
            ("flux", "x_embedder"),
        ):
            model = load(kind, "convrot8", dtype=torch.float16)
            model.save_pretrained(tmp_path / kind)
            for one in (model, load(kind, folder=tmp_path / kind, dtype=torch.float16)):
                assert name not in formats(one)
                assert one.get_submodule(name).weight.dtype == torch.float32


class TestRoundTrips:
    @pytest.mark.parametrize("names", [["w4a16"], pytest.param(FAMILIES, marks=pytest.mark.slow)])
    def test_in_a_new_process(self, load, tmp_path, names):
        """The last cases are pipelines. The process imports narrowlab only after it has failed."""
        expected = {}
        for kind in MODELS:
            for index, format in enumerate(names):
                model = load(
                    kind, format, options={"embeddings": format in OURS and kind != "gpt2"}
                )
                size = "1GB" if index % 2 else "20KB"
                model.save_pretrained(tmp_path / f"{kind}-{format}", max_shard_size=size)
                expected[f"{kind}-{format}"] = run(model)
        for format in names:
            model, name = load("flux", format), f"pipeline-{format}"
            flux_pipeline(model).save_pretrained(tmp_path / name)
            expected[name] = run(model)
        save_file(expected, tmp_path / "expected.safetensors")
        script = ROOT / "tests" / "integrations" / "reload_pretrained.py"
        done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.split()[-1] == str(len(expected))

    @pytest.mark.parametrize("kind", MODELS)
    def test_after_quantize_and_twice(self, load, kind, tmp_path):
        model = nl.quantize(load(kind), "convrot8", embeddings=True)
        if kind != "flux":
            model.generation_config.max_new_tokens = 7
        model.save_pretrained(tmp_path)
        load(kind, folder=tmp_path).save_pretrained(tmp_path)
        again, report = load(kind, folder=tmp_path, output_loading_info=True, device_map="auto")
        assert same_state(again, model) and is_same(again, model) and not any(report.values())
        assert tied_layers(quantized_layers(again)) == tied_layers(quantized_layers(model))
        assert kind == "flux" or again.generation_config.max_new_tokens == 7
        assert not any(
            one.requires_grad for one in quantized_layers(again).popitem()[1].parameters()
        )

    def test_a_tied_table_is_stored_once(self, load, tmp_path):
        load("tied", "w8a16", options={"embeddings": True}).save_pretrained(tmp_path)
        names = [name for name in load_file(tmp_path / "model.safetensors") if "codes" in name]
        assert len(names) == 8 and "model.embed_tokens.matrix.weight_codes" in names

    def test_another_class_and_dtype(self, load, tmp_path):
        (model := load("tied", "codebook4", options={"embeddings": True})).save_pretrained(tmp_path)
        base = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
        assert error(base(IDS).last_hidden_state, model.model(IDS).last_hidden_state) < 0.02
        assert base.layers[0].mlp.up_proj.row_norms.dtype == torch.bfloat16

    def test_convolutions(self, tmp_path):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        dense = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks)
        dense.save_pretrained(tmp_path / "dense")
        config = DiffusersConfig({"*": "convrot8", "conv2": "qint8"}, convolutions=True)
        model = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config)
        model.save_pretrained(tmp_path / "narrow")
        again, x = type(dense).from_pretrained(tmp_path / "narrow"), torch.randn(1, 3, 8, 8)
        assert "conv_out" in formats(again) and torch.equal(again(x, 1).sample, model(x, 1).sample)

    def test_a_format_of_your_own(self, load, tmp_path):
        (model := nl.quantize(load("llama"), RowInt8())).save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"'mine'.*NarrowlabConfig\(my_format\)"):
            load("llama", folder=tmp_path)
        with pytest.warns(UserWarning, match="already has a `quantization_config`"):
            assert is_same(load("llama", RowInt8(), folder=tmp_path), model)

    @pytest.mark.parametrize("by_name", [False, True])
    def test_a_pipeline_quantizes_its_parts(self, saved, tmp_path, by_name):
        sizes = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2}
        encoder = transformers.T5EncoderModel(transformers.T5Config(**sizes, vocab_size=48))
        pipeline = flux_pipeline(flux())
        pipeline.register_modules(text_encoder_2=encoder)
        pipeline.save_pretrained(tmp_path)
        mapping = {
            "transformer": DiffusersConfig("w8a16"),
            "text_encoder_2": NarrowlabConfig("w8a16"),
        }
        asked = {"quant_backend": "narrowlab", "quant_kwargs": {"format": "w8a16"}}
        config = diffusers.PipelineQuantizationConfig(
            **asked if by_name else {"quant_mapping": mapping}
        )
        absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "tokenizer_2"))
        loaded = type(pipeline).from_pretrained(tmp_path, quantization_config=config, **absent)
        assert is_same(loaded.transformer, nl.quantize(pipeline.transformer, "w8a16"))
        assert same_state(loaded.text_encoder_2, nl.quantize(encoder, "w8a16"))


@both
class TestDamagedFiles:
    @pytest.fixture
    def shard(self, load, kind, tmp_path):
        load(kind, "w4a16").save_pretrained(tmp_path, max_shard_size="10KB")
        return sorted(tmp_path.glob("*.safetensors"))[1]

    def test_truncated_or_missing(self, load, kind, shard):
        shard.write_bytes(shard.read_bytes()[:-9])
        with pytest.raises(ValueError, match=f"{shard.name}: truncated"):
            load(kind, folder=shard.parent)
        shard.unlink()
        with pytest.raises(OSError, match=shard.name):
            load(kind, folder=shard.parent)

    def test_a_broken_copy(self, load, kind, shard):
        shard.write_bytes(shard.read_bytes()[:-400] + bytes(400))
        with pytest.raises(ValueError, match=f"{shard.name} does not match its checksum"):
            load(kind, folder=shard.parent)

    def test_a_tensor_is_missing_or_bad(self, load, kind, shard):
        shard.with_name("narrowlab_crc32.json").unlink()
        tensors = load_file(shard)
        name = next(name for name in tensors if name.endswith("weight_scales"))
        save_file(tensors | {name: tensors[name] * torch.nan}, shard)
        with pytest.raises(ValueError, match=r"safetensors.*hold NaN"):
            load(kind, folder=shard.parent)
        save_file({key: one for key, one in tensors.items() if key != name}, shard)
        with pytest.raises(ValueError, match=f"safetensors.*{name.rpartition('.')[0]} are missing"):
            load(kind, folder=shard.parent)

    def test_a_newer_version(self, load, kind, shard):
        fields = json.loads((file := shard.parent / "config.json").read_text())
        fields["quantization_config"] = {"quant_method": "narrowlab", "version": 2, "new": []}
        file.write_text(json.dumps(fields))
        with pytest.raises(ValueError, match=r"config\.json.*version 2.*upgrade"):
            load(kind, folder=shard.parent)


class TestWhatABackendOwes:
    @pytest.mark.parametrize("kind", ["tied", "flux"])
    def test_dequantize_leaves_an_ordinary_model(self, load, kind, tmp_path):
        model = load(kind, "w8a16", options={"embeddings": True})
        before = run(model)
        assert model.dequantize() is model and repr(model) == repr(load(kind))
        assert error(run(model), before) < 0.02 and b"narrowlab" not in pickle.dumps(model)
        assert model.num_parameters() == load(kind).num_parameters()
        model.save_pretrained(tmp_path)
        assert "narrowlab" not in (tmp_path / "config.json").read_text()
        assert is_same(load(kind, folder=tmp_path), model)
        model.half()

    @both
    def test_copies_and_casts(self, load, kind):
        model = load(kind, "convrot8")
        for one in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to("cpu")):
            assert is_same(one, model)
        with pytest.raises(ValueError, match="not supported for quantized model"):
            model.half()

    @pytest.mark.parametrize("kind", ["tied", "flux"])
    @pytest.mark.parametrize("way", ["cpu_offload", "disk_offload"])
    def test_offloading(self, load, kind, way, tmp_path):
        import accelerate

        model = load(kind, "w4a16", options={"embeddings": True})
        before = run(model)
        where = {"offload_dir": tmp_path} if way == "disk_offload" else {}
        getattr(accelerate, way)(model, execution_device="cpu", **where)
        assert torch.equal(run(model), before)

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", ["tied", "flux"])
    def test_compiling(self, load, kind):
        model = load(kind, "w4a16", options={"embeddings": True})
        before = run(model)
        model.compile(fullgraph=True, backend="eager")
        assert torch.equal(run(model), before)

    def test_lora_trains_and_merges(self, load, tmp_path):
        base = load("tied", "w8a16", options={"embeddings": True}, dtype=torch.float32)
        model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
        transformers.trainer_utils.validate_quantization_for_training(model)
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(5):
            losses.append(model(IDS, labels=IDS).loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] - 0.1
        (merged := nl.merge_lora(model)).save_pretrained(tmp_path)
        assert is_same(load("tied", folder=tmp_path, dtype=torch.float32), merged)

    def test_an_adapter_on_flux_gets_gradients(self, load):
        model = load("flux", "convrot8")
        model.add_adapter(LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
        run.__wrapped__(model).square().sum().backward()
        assert all(one.grad.any() for name, one in model.named_parameters() if "lora" in name)

    @pytest.mark.gpu
    @pytest.mark.parametrize("kind", ["tied", "flux"])
    def test_on_the_gpu_and_split_with_the_cpu(self, load, kind, tmp_path):
        options = {"embeddings": True}
        expected = run(load(kind, "w8a16", options=options))
        model = load(kind, "w8a16", options=options, device_map="cuda")
        model.save_pretrained(tmp_path)
        again = load(kind, folder=tmp_path, device_map="cuda")
        assert all(one.is_cuda for one in (*model.parameters(), *again.parameters()))
        assert torch.equal(run(again, "cuda"), run(model, "cuda"))
        last = "proj_out" if kind == "flux" else "model.layers"
        names = [name for name, _ in model.named_children() if name != "model"]
        names += (
            [f"model.{name}" for name, _ in model.model.named_children()] if kind == "tied" else []
        )
        split = {name: "cpu" if name == last else 0 for name in names}
        for one in (
            load(kind, "w8a16", options=options, device_map=split),
            load(kind, folder=tmp_path, device_map=split),
        ):
            assert error(run(one, "cuda"), expected) < 0.03


def test_weights_that_are_renamed_and_split_on_loading(tmp_path):
    """Mixtral's file has other names than its modules, and a tensor for each expert."""
    config = transformers.MixtralConfig(
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=1,
        vocab_size=48,
        num_local_experts=2,
    )
    kind = transformers.MixtralForCausalLM
    (dense := kind(config).eval()).save_pretrained(tmp_path / "dense")
    model = kind.from_pretrained(tmp_path / "dense", quantization_config=NarrowlabConfig("w8a16"))
    model.save_pretrained(tmp_path / "narrow")
    assert is_same(model, nl.quantize(dense, "w8a16"))
    assert is_same(kind.from_pretrained(tmp_path / "narrow"), model)


def test_a_table_keeps_the_scale_that_no_file_holds(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 48}
    kind = transformers.Gemma3ForCausalLM
    dense = kind(transformers.Gemma3TextConfig(**sizes, num_hidden_layers=1)).eval()
    dense.save_pretrained(tmp_path / "dense")
    config = NarrowlabConfig("w8a16", embeddings=True)
    model = kind.from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path / "narrow")
    assert model.model.embed_tokens.embed_scale == 8 and error(run(model), run(dense)) < 0.03
    assert is_same(kind.from_pretrained(tmp_path / "narrow"), model)
