"""`.weight` reads as the decoded weight, and a write to it is never lost."""

import copy
import pickle

import pytest
import torch
from torch import nn

import narrowlab as nl
from support import dense, error, tokens

NEW = torch.linspace(-1, 1, 48 * 256).view(48, 256).bfloat16()


@pytest.fixture
def layer():
    return nl.quantize(dense(bias=False), "convrot8")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_reads_like_a_tensor(layer, mode):
    with mode():
        plain = layer.weight.clone()
        assert type(plain) is torch.Tensor
        assert (layer.weight.shape, layer.weight.dtype) == ((48, 256), torch.bfloat16)
        for read in (
            lambda w: w.T.contiguous(),
            lambda w: w.reshape(-1)[5:9] * 2,
            lambda w: torch.cat(w.chunk(3)),
            lambda w: torch.tensor(w.detach().cpu().float().numpy()),
            lambda w: torch.tensor(w[0].tolist()),
            lambda w: pickle.loads(pickle.dumps(w)),
            copy.deepcopy,
        ):
            assert torch.equal(read(layer.weight), read(plain))
    assert repr(layer.weight) == repr(plain)


def test_its_dtype_and_device_are_read_without_decoding(layer, monkeypatch):
    monkeypatch.setattr(type(layer.format), "dequantize", None)
    assert (layer.weight.data.dtype, layer.weight.device.type) == (torch.bfloat16, "cpu")


def test_a_compiled_module_can_read_it(layer):
    x = tokens(3, 256)
    fast = torch.compile(lambda x: x @ layer.weight.T, fullgraph=True, backend="aot_eager")
    assert torch.equal(fast(x), x @ layer.weight.T)


def add_in_place(layer):
    layer.weight.data += NEW - layer.weight


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(NEW)),
        lambda layer: setattr(layer.weight, "data", NEW),
        lambda layer: layer.weight.copy_(NEW),
        lambda layer: layer.weight.detach().zero_().add_(NEW),
        lambda layer: torch.mul(NEW, 1, out=layer.weight),
        lambda layer: torch._foreach_copy_([layer.weight], [NEW]),
        lambda layer: layer.load_state_dict({"weight": NEW}),
        add_in_place,
    ],
)
def test_a_write_to_the_whole_takes_effect(layer, write, mode):
    with mode():
        write(layer)
    assert error(layer.weight, NEW) < 0.01


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda layer: layer.weight.__setitem__(0, 1.0), "slice or view"),
        (lambda layer: layer.weight.data.T[3].zero_(), "slice or view"),
        (lambda layer: layer.float().weight.numpy().fill(0), "read-only"),
        (lambda layer: layer.weight.fill_(torch.nan), "NaN"),
        (lambda layer: setattr(layer, "weight", NEW.T), r"shape \(48, 256\)"),
        (lambda layer: layer.weight.requires_grad_(), "frozen"),
    ],
)
def test_any_other_write_raises(layer, write, message):
    before = layer.tensors["codes"].clone()
    with pytest.raises((RuntimeError, ValueError), match=message):
        write(layer)
    assert torch.equal(layer.tensors["codes"], before)


def test_rotated_codes_cannot_load_into_an_unrotated_layer():
    state = nl.quantize(dense(), "convrot4").state_dict()
    with pytest.raises(RuntimeError, match="rotated_codes"):
        nl.quantize(dense(), "w4a4").load_state_dict(state)
