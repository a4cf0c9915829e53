"""A quantized embedding decodes single rows, and a tied head shares its tensors."""

import copy
import pickle

import pytest
import torch
from torch import nn

import narrowlab as nl
from narrowlab.nn.storage import resident_bytes
from support import NAMES, RowInt8, error, same_state


class Tied(nn.Module):
    def __init__(self, table=nn.Embedding):
        super().__init__()
        self.embed, self.head = table(300, 128), nn.Linear(128, 300, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


IDS = torch.tensor([[0, 299, 31, 32], [127, 128, 31, 260]])


@pytest.mark.parametrize("format", NAMES)
def test_rows_are_those_of_the_whole_table(format, device):
    table = nl.quantize(nn.Embedding(300, 200, device=device), format, embeddings=True)
    ids, whole = IDS.to(device), table.weight.clone()
    for some in (ids, ids.T.int(), ids[0, 1]):
        torch.testing.assert_close(table(some), whole[some], rtol=0, atol=1e-5)
    assert table(ids[:0]).shape == (0, 4, 200)


@pytest.mark.parametrize("format", ["w4a16", "codebook4"])
@pytest.mark.parametrize("index", [-1, 300])
def test_an_index_outside_the_table_raises(format, index):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        nl.quantize(nn.Embedding(300, 64), format, embeddings=True)(torch.tensor([index]))


@pytest.mark.parametrize("table", [nn.Embedding, Scaled])
def test_a_tied_head_shares_the_table_wherever_it_goes(table, tmp_path):
    dense = Tied(table)
    plan = nl.plan(dense, "convrot8", embeddings=True)
    model = nl.quantize(copy.deepcopy(dense), "convrot8", embeddings=True)
    size = 300 * (128 + 4)
    assert (plan.bytes_before.sum(), plan.bytes_after.sum()) == (resident_bytes(dense), size)
    assert error(model(IDS), dense(IDS)) < 0.02
    nl.save(model, file := tmp_path / "tied.safetensors")
    assert file.stat().st_size < 1.05 * size
    with torch.device("meta"):
        skeleton = Tied(table)
    twice = nl.quantize(copy.deepcopy(model), "convrot8", embeddings=True)
    for one in (pickle.loads(pickle.dumps(model)), nl.load(skeleton, file), nl.load(twice, file)):
        assert resident_bytes(one) == size and torch.equal(one(IDS), model(IDS))
        assert same_state(one, model) and one.half().embed(IDS).dtype == torch.float16
    nl.dequantize(model)
    assert model.head.weight is model.embed.weight and type(model.embed) is table


def test_a_write_reaches_both():
    model = nl.quantize(Tied(), "w8a16", embeddings=True)
    model.embed.weight = new = torch.randn(300, 128)
    assert error(model.head.weight.clone(), new) < 0.01


@pytest.mark.parametrize(
    ("format", "options", "reason"),
    [
        ("w4a16", {}, "tied to embed; embeddings=True converts both"),
        ("w4a16", {"embeddings": True, "exclude": "head"}, "tied to head, which does not take"),
        ({"*": "w4a16", "head": "w8a16"}, {"embeddings": True}, "which does not take this format"),
        (RowInt8(), {"embeddings": True}, "mine cannot decode single rows"),
    ],
)
def test_a_tie_is_never_cut(format, options, reason):
    with pytest.raises(ValueError, match=reason):
        nl.quantize(Tied(), format, **options)


def test_max_norm_is_not_dropped():
    with pytest.raises(ValueError, match="max_norm"):
        nl.quantize(nn.Embedding(8, 64, max_norm=1), "w8a16", embeddings=True)


def test_an_adapter_on_the_table_merges():
    from peft import LoraConfig, get_peft_model

    base = nl.quantize(nn.Sequential(nn.Embedding(300, 64)), "w8a16", embeddings=True)
    model = get_peft_model(base, LoraConfig(target_modules=["0"], init_lora_weights=False))
    adapted = model(IDS)
    assert error(nl.merge_lora(model)(IDS), adapted) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("format", ["w4a16", "convrot8", "codebook4"])
def test_it_compiles_for_many_lengths(format, device):
    model = nl.quantize(Tied(Scaled).to(device), format, embeddings=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for length in (1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233):
        ids = torch.arange(length, device=device)
        assert error(compiled(ids), model(ids)) < 1e-4
