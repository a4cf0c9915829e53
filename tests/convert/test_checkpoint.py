import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import narrowlab as nl
from narrowlab.results.atomic import replacing
from support import ROOT, RowInt8, dense, error, mlp, same_state, tokens


@pytest.fixture
def path(tmp_path):
    nl.save(nl.quantize(mlp(), "convrotint4"), tmp_path / "new" / "m.safetensors")
    return tmp_path / "new" / "m.safetensors"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["narrowlab"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, header)
    save_file(tensors, path, {"narrowlab": json.dumps(header)})


@pytest.mark.parametrize(("stem", "formats"), [("version1", 15), ("version1_codebook", 11)])
def test_a_checkpoint_of_version_1_still_opens(stem, formats):
    """The file holds a layer in each format, named after it, and what each one decoded to."""
    file = ROOT / "tests" / "convert" / f"{stem}.safetensors"
    decoded = {
        name[8:]: one for name, one in load_file(file).items() if name.startswith("decoded_")
    }
    skeleton = nn.ModuleDict({name: dense(256, 2, device="meta") for name in decoded})
    for name, weight in decoded.items():
        skeleton.register_buffer(f"decoded_{name}", weight)
    model = nl.load(skeleton, file)
    assert len(decoded) == formats
    for name, weight in decoded.items():
        assert model[name].format.name == name
        assert error(model[name].weight, weight) < 1e-3


def test_a_codebook_layer_uses_the_rotation_in_its_file(path):
    def reverse(tensors, header):
        tensors["permutation"] = 255 - tensors["permutation"]

    layer, x = nl.quantize(dense(), "codebook4"), tokens(2, 256)
    nl.save(layer, path)
    rewrite(path, reverse)
    loaded = nl.load(dense(device="meta"), path)
    assert torch.equal(loaded.weight, layer.weight.flip(1))
    assert torch.equal(loaded(x), layer(x.flip(1)))


def test_the_file_holds_the_state_dict(path):
    model = nl.load(mlp("meta"), path)
    assert load_file(path).keys() == model.state_dict().keys()


def test_tied_weights_and_unlisted_buffers_come_back(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50, tie_word_embeddings=True)
    model = nl.quantize(LlamaForCausalLM(config).eval(), "convrot8", exclude="lm_head")
    nl.save(model, tmp_path / "m.safetensors")
    with torch.device("meta"):
        skeleton = LlamaForCausalLM(config).eval()
    nl.load(skeleton, tmp_path / "m.safetensors")
    assert skeleton.lm_head.weight is skeleton.model.embed_tokens.weight
    ids = torch.arange(8)[None]
    assert torch.equal(skeleton(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, header: header.update(version=2), "version 2.*upgrade"),
        (lambda tensors, header: header.pop("layers"), "header is damaged"),
        (
            lambda tensors, header: tensors.pop("2.rotated_ratios"),
            "lacks the tensor 2.rotated_ratios",
        ),
        (lambda tensors, header: tensors.pop("1.bias"), "lacks 1.bias"),
        (lambda tensors, header: tensors.update(other=torch.ones(1)), "this one has no other"),
        (lambda tensors, header: tensors["2.rotated_scales"].fill_(torch.nan), "scales hold NaN"),
        (lambda tensors, header: header["layers"]["2"].update(format="convrotint3"), "needs codes"),
    ],
)
def test_a_damaged_file_is_named_and_changes_nothing(path, change, message):
    rewrite(path, change)
    skeleton = mlp("meta")
    with pytest.raises(ValueError, match=f"m.safetensors: .*{message}"):
        nl.load(skeleton, path)
    assert type(skeleton[0]) is nn.Linear and skeleton[1].weight.is_meta


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fill_the_disk(tensors, scratch, metadata):
        scratch.write_bytes(b"half")
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr("narrowlab.convert.checkpoint.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        nl.save(mlp(), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_custom_format_needs_its_object(path):
    model, x = nl.quantize(dense(), RowInt8()), tokens(2, 256)
    nl.save(model, path)
    with pytest.raises(ValueError, match=r"'mine'.*formats=\[my_format\]"):
        nl.load(dense(), path)
    loaded = nl.load(dense(device="meta"), path, formats=[RowInt8()])
    assert same_state(loaded, model) and torch.equal(loaded(x), model(x))


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(ValueError, match="torchao and quanto save their own"):
        nl.save(nl.quantize(mlp(), "int8"), path)
    with pytest.raises(ValueError, match="meta device"):
        nl.save(mlp("meta"), path)
    with pytest.raises(IsADirectoryError, match="name a file"):
        nl.save(mlp(), path.parent)
    with pytest.raises(ValueError, match="did you mean 'comfy'"):
        nl.save(mlp(), path, layout="comfyui")


@pytest.mark.parametrize("key", ["permutation", "signs", "row_norms"])
def test_a_damaged_rotation_or_norm_is_named(path, key):
    nl.save(nl.quantize(dense(), "codebook4"), path)
    rewrite(path, lambda tensors, _: tensors[key].fill_(torch.nan if "norms" in key else 0))
    with pytest.raises(ValueError, match=f"is damaged: its {key}"):
        nl.load(dense(), path)


def zero_the_end(file):
    whole = file.read_bytes()
    file.write_bytes(whole[: -len(whole) // 4].ljust(len(whole), b"\0"))


@pytest.mark.parametrize("layout", ["narrowlab", "comfy"])
def test_a_broken_copy_is_refused(path, layout):
    nl.save(nl.quantize(nn.Sequential(dense(256, 256)), "convrot8"), path, layout=layout)
    zero_the_end(path)
    skeleton = nn.Sequential(dense(256, 256))
    with pytest.raises(ValueError, match=r"m.safetensors: damaged: 0\.\w+ does not match"):
        nl.load(skeleton, path)
    assert type(skeleton[0]) is nn.Linear


def test_the_next_save_removes_what_a_killed_one_left_but_not_a_living_one(path):
    script = (
        "import os, pathlib, sys; from narrowlab.results.atomic import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as part:\n"
        "    part.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    (left,) = set(path.parent.iterdir()) - {path}
    assert not left.name.startswith(".")
    with replacing(other := path.with_name("other")) as part:
        part.write_text("whole")
        nl.save(mlp(), path)
    assert set(path.parent.iterdir()) == {path, other} and other.read_text() == "whole"


@pytest.mark.parametrize("how", ["whole", "by block"])
def test_a_compiled_model_saves_and_loads_as_a_plain_one(path, how):
    def compiled(model):
        if how == "whole":
            return torch.compile(model, backend="eager")
        return nn.Sequential(*(torch.compile(one, backend="eager") for one in model))

    plain, x = nl.load(mlp(), path), tokens(2, 256)
    skeleton = compiled(mlp())
    skeleton(x)
    assert nl.load(skeleton, path) is skeleton and torch.equal(skeleton(x), plain(x))
    nl.save(skeleton, path)
    assert same_state(nl.load(mlp(), path), plain)
