import copy
import pickle

import pytest
import torch
from torch import nn

import narrowlab as nl
from narrowlab.nn.storage import resident_bytes
from support import RowInt8, dense, error, mlp, quantized, tokens


@pytest.fixture
def model():
    def block():
        return nn.ModuleDict({"q_proj": dense(256, 256), "up": dense(256, 512)})

    return nn.ModuleDict({"blocks": nn.ModuleList([block(), block()]), "head": dense()})


def formats_in(model):
    modules = model.named_modules()
    return {name: module.format.name for name, module in modules if hasattr(module, "format")}


def test_a_bare_layer_is_converted_in_place_and_keeps_its_hooks():
    layer, calls = nn.Linear(256, 8), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert nl.quantize(layer, " CONVROT8 ") is layer
    layer(torch.ones(256))
    assert calls == [1] and "format=convrot8" in repr(layer)
    assert not any(parameter.requires_grad for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "q_proj"}, {"blocks.0.q_proj", "blocks.1.q_proj"}),
        ({"include": ["blocks.1"], "exclude": "*_proj"}, {"blocks.1.up"}),
        ({"exclude": "blocks"}, {"head"}),
        ({"min_features": 49, "exclude": "0"}, {"blocks.1.q_proj", "blocks.1.up"}),
    ],
)
def test_patterns_choose_layers(model, options, expected):
    table = nl.plan(model, "convrot8", **options)
    assert set(table[table.status == "converted"].layer) == expected
    assert not formats_in(model)
    assert set(formats_in(nl.quantize(model, "convrot8", **options))) == expected


def test_the_most_specific_pattern_of_a_recipe_wins(model):
    nl.quantize(
        model, {"*": "convrot8", "up": "convrotint4", "blocks.1": RowInt8(), "head": "bf16"}
    )
    assert formats_in(model) == {
        "blocks.0.q_proj": "convrot8",
        "blocks.0.up": "convrotint4",
        "blocks.1.q_proj": "mine",
        "blocks.1.up": "mine",
    }


@pytest.mark.parametrize("format", ["convrotint3", "w4a4", "qint8", "int8", RowInt8()])
def test_the_plan_predicts_the_bytes_even_on_the_meta_device(model, format):
    table = nl.plan(copy.deepcopy(model).to("meta"), format)
    before = resident_bytes(model)
    saved = before - resident_bytes(nl.quantize(model, format))
    assert (table.bytes_before - table.bytes_after).sum() == pytest.approx(saved, abs=64)


def test_what_cannot_be_converted_is_listed_and_warned_of():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    experts = nn.Module()
    experts.stacked = nn.Parameter(torch.ones(4, 16, 16))
    model = nn.Sequential(
        dense(),
        Doubling(16, 16),
        nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        experts,
        nn.LazyLinear(4),
    )
    reasons = nl.plan(model, "convrot8").set_index("layer").reason
    assert "forward of its own" in reasons["1"] and "computed" in reasons["2"]
    assert "3-D" in reasons["3.stacked"] and "lazy" in reasons["4"]
    with pytest.warns(UserWarning, match=r"left unquantized: 1 .*3\.stacked"):
        assert formats_in(nl.quantize(model, "convrot8")) == {"0": "convrot8"}


class Spelt(nn.Linear):
    def forward(self, x):
        y = torch.matmul(x, self.weight.t())
        return y if self.bias is None else self.bias + y


class Delegating(Spelt):
    def forward(self, x):
        return super().forward(x)


class Functional(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, bias=self.bias)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [Spelt, Delegating, Functional])
def test_a_subclass_that_computes_the_plain_product_is_converted(kind, bias):
    original, x = kind(64, 64, bias=bias), torch.randn(8, 64)
    layer = quantized(original, "convrot8")
    assert 0 < error(layer(x), original(x)) < 0.02 and type(nl.dequantize(layer)) is kind


def _in_place(self, x):
    y = nn.Linear.forward(self, x)
    self.weight.add(1)
    return y


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x @ self.weight + self.bias,
        lambda self, x: x @ self.weight.T,
        lambda self, x: x @ self.weight.T + self.bias + self.bias,
        lambda self, x: torch.add(x @ self.weight.T, self.bias, alpha=2),
        lambda self, x: nn.Linear.forward(self, x) * (2 if self.training else 1),
        lambda self, x: (x @ self.weight.T + self.bias) if x.T else x,
        lambda self, x: x @ getattr(self, "other", self.weight).T + self.bias,
        lambda self, x, scale=None: x @ self.weight.T + self.bias,
        _in_place,
    ],
)
def test_any_other_forward_is_left_alone(forward):
    layer = type("Odd", (nn.Linear,), {"forward": forward})(64, 64).eval()
    assert nl.plan(layer, "convrot8").reason[0] == "Odd has a forward of its own"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "format", ["convrot8", "int8", "qint8", RowInt8, {"*": "w4a16", "head": "bf16"}]
)
def test_running_the_same_cell_twice_is_harmless(model, format):
    before = dict(nl.quantize(model, format).named_parameters())
    assert nl.quantize(model, format) is model
    assert all(before[name] is one for name, one in model.named_parameters())


def test_a_format_that_was_edited_since_is_pointed_out(model):
    nl.quantize(model, RowInt8)
    with pytest.warns(UserWarning, match="an earlier mine; nl.dequantize it first"):
        nl.quantize(model, type("Edited", (RowInt8,), {}))


def test_a_missing_package_is_the_reason(monkeypatch):
    monkeypatch.setattr("narrowlab.integrations.torchao.find_spec", lambda name: None)
    assert "without mslk" in nl.plan(dense(), "nvfp4_triton").reason[0]


def test_a_layer_with_two_owners_is_converted_once():
    layer = dense(256, 256)
    model = nl.quantize(nn.Sequential(layer, layer), "convrot8", include="1")
    assert model[0] is model[1] and model[0].format.name == "convrot8"


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_layer_that_has_had_accelerates_hook_runs_quantized(is_removed):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    original, x = dense(), tokens(4, 256)
    hooked = add_hook_to_module(copy.deepcopy(original), ModelHook())
    if is_removed:
        remove_hook_from_module(hooked)
    assert torch.equal(nl.quantize(hooked, "convrot4")(x), quantized(original, "convrot4")(x))
    assert torch.equal(nl.dequantize(hooked)(x), nl.dequantize(quantized(original, "convrot4"))(x))


def test_bf16_narrows_only_wider_layers():
    assert not formats_in(nl.quantize(mlp(), "bf16"))
    wide = mlp(dtype=torch.float32)
    assert resident_bytes(quantized(wide, "bf16")) < 0.52 * resident_bytes(wide)


class Growing(RowInt8):
    def quantize(self, weight):
        return {"weight": weight.float(), "scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("model", "format", "message"),
    [
        (mlp(), "convrot9", "did you mean 'convrot8'"),
        (mlp(), object(), "lacks name, quantize, dequantize"),
        (mlp(), Growing(), "would grow"),
        (mlp("meta"), "convrot8", "0 has no weights"),
        (nn.ReLU(), "convrot8", "no layer can be converted"),
        (dense(100), "int8", "needs N and K divisible by 8"),
        (quantized(dense(), "w4a4"), "convrot8", "already quantized to w4a4"),
        (mlp(), "fp8_row", "torchao cannot run fp8_row on cpu"),
    ],
)
def test_errors_name_the_cause(model, format, message):
    with pytest.raises(ValueError, match=message):
        nl.quantize(model, format)


def test_a_misspelt_pattern_is_pointed_out(model):
    with pytest.warns(UserWarning, match="'haed' matches no layer; did you mean 'head'"):
        nl.quantize(model, "convrot8", exclude="haed")


@pytest.mark.parametrize("name", ["float8", "int8", "qint8", "qfloat8"])
def test_library_formats_shrink_a_bare_layer_in_place(name):
    original, x = dense(), tokens(32, 256)
    layer = quantized(original, name)
    assert 0 < error(layer(x), original(x)) < 0.04
    assert resident_bytes(layer) < 0.55 * resident_bytes(original)


@pytest.mark.gpu
@pytest.mark.slow  # quanto builds its extension
def test_quantos_fp8_keeps_its_bias_on_the_gpu():
    original, x = dense(256, 256, device="cuda"), tokens(32, 256, device="cuda")
    original.bias.fill_(5)
    assert error(quantized(original, "qfloat8")(x), original(x)) < 0.01


def test_a_custom_format_trains_compiles_and_pickles():
    original, x = dense(), tokens(4, 256).requires_grad_()
    layer = pickle.loads(pickle.dumps(quantized(original, RowInt8)))
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert error(y, original(x)) < 0.01
    gradients = [torch.autograd.grad(out.sum(), x)[0] for out in (y, original(x))]
    assert error(*gradients) < 0.01
