import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import narrowlab as nl
from narrowlab.nn.storage import resident_bytes
from support import NAMES, RowInt8, error, same_state


def network(device="cpu"):
    with torch.device(device):
        return nn.Sequential(
            nn.Conv2d(3, 64, 3, padding=1),  # 27 values a filter, which are padded
            nn.Conv2d(64, 64, 4, stride=2, padding=1, groups=2, padding_mode="reflect"),
            nn.Flatten(),
            nn.Linear(1024, 16),
        )


def converted(model, format):
    return nl.quantize(copy.deepcopy(model), format, convolutions=True)


@pytest.mark.parametrize("format", [*NAMES, "int8", "float8", "qint8", RowInt8()])
def test_a_convolution_shrinks_and_runs_on_its_decoded_weight(format):
    dense, x = nn.Conv2d(64, 32, 2, stride=2), torch.randn(2, 64, 8, 8)
    layer = nl.quantize(copy.deepcopy(dense), format, convolutions=True)
    decoded = layer.weight.clone()
    assert torch.equal(layer(x), functional.conv2d(x, decoded, dense.bias, stride=2))
    assert 0 < error(decoded, dense.weight) < 0.7
    assert resident_bytes(layer) < 0.35 * resident_bytes(dense)
    assert "decoded on each call" in repr(layer)


def test_convolutions_are_an_opt_in_that_the_plan_predicts():
    model = network()
    assert "convolutions=True" in nl.plan(model, "convrot8").set_index("layer").reason["1.weight"]
    table = nl.plan(network("meta"), "convrot8", convolutions=True).set_index("layer")
    assert list(table.status) == ["converted"] * 3
    saved = resident_bytes(model) - resident_bytes(again := converted(model, "convrot8"))
    assert saved == (table.bytes_before - table.bytes_after).sum()
    assert same_state(converted(again, "convrot8"), again)
    with pytest.raises(ValueError, match=r"0, 1, 3 \(already quantized to convrot8"):
        converted(again, "w4a16")


def test_it_compiles_copies_casts_and_passes_gradients(device):
    dense, x = network(device), torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
    model = pickle.loads(pickle.dumps(converted(dense, "convrot8")))
    y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, model(x)) and error(y, dense(x)) < 0.03
    assert error(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, dense(x)))) < 0.03
    assert model.bfloat16()(x.bfloat16()).dtype == model[1].weight.dtype == torch.bfloat16


def test_a_write_to_the_weight_is_never_lost():
    dense, other = network(), network()
    model = converted(dense, "convrot8")
    model[1].weight.data *= 2
    assert error(model[1].weight, 2 * dense[1].weight) < 0.02
    model.load_state_dict(other.state_dict())
    assert same_state(model, converted(other, "convrot8"))
    model = converted(dense, "qint8")
    model[1].weight = other[1].weight
    assert error(model[1].weight, other[1].weight) < 0.01


def test_it_saves_and_loads_into_a_skeleton(tmp_path):
    model, x = converted(network(), "convrotint4"), torch.randn(2, 3, 8, 8)
    nl.save(model, path := tmp_path / "model.safetensors")
    for skeleton in (network("meta"), converted(network(), "convrot8")):
        assert torch.equal(nl.load(skeleton, path)(x), model(x))
    wrong = network()
    wrong[3] = nn.Linear(1024, 8)
    with pytest.raises(ValueError, match="another model"):
        nl.load(wrong, path)
    assert type(wrong[1]) is nn.Conv2d
    with pytest.raises(ValueError, match="no quantized convolutions"):
        nl.save(model, path, layout="comfy")
