import copy
import re
import warnings

import pytest
import torch
from peft import LoHaConfig, LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn

import narrowlab as nl
from hub_support import BACKENDS, IDS, gpt2, llama
from support import dense, error, quantized, tokens

pytestmark = pytest.mark.filterwarnings("ignore:TorchaoLoraLinear", "ignore:fan_in_fan_out")
backends = pytest.mark.parametrize("format", BACKENDS)
MERGES = {"ours": nl.merge_lora, "peft's": lambda model: model.merge_and_unload()}
merges = pytest.mark.parametrize("merge", MERGES.values(), ids=MERGES)


def adapted(format, size, dtype=torch.float32, **options):
    """One layer under an adapter whose update is `size` times as large as the weight."""
    base = nl.quantize(nn.Sequential(dense(256, 64, bias=False, dtype=dtype)), format)
    config = LoraConfig(target_modules=["0"], init_lora_weights=False, **options)
    model = get_peft_model(base, config)
    update = base[0].get_delta_weight("default").detach()
    scale = size * 0.02 / update.std()
    base[0].lora_B["default"].weight.data *= scale
    return model, base[0].base_layer, update * scale


@backends
@pytest.mark.parametrize("quantize_first", [True, False])
def test_the_head_of_a_classifier_trains_and_is_saved(format, quantize_first, tmp_path):
    original = llama("LlamaForSequenceClassification", num_labels=8)
    model = quantized(original, format) if quantize_first else copy.deepcopy(original)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    model.add_adapter("second", LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    nl.quantize(model, format)
    heads = model.score.modules_to_save
    assert type(heads["default"]) is type(heads["second"]) is nn.Linear
    assert heads["default"].weight.requires_grad and not heads["second"].weight.requires_grad
    optimizer, labels = torch.optim.SGD([heads["default"].weight], 0.05), torch.tensor([1, 5])
    first = model(IDS, labels=labels).loss.item()
    for _ in range(5):
        optimizer.zero_grad()
        model(IDS, labels=labels).loss.backward(inputs=[heads["default"].weight])
        optimizer.step()
    assert model(IDS, labels=labels).loss < 0.2 * first
    model.save_pretrained(tmp_path, selected_adapters=["default"])
    loaded = PeftModel.from_pretrained(quantized(original, format), tmp_path)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("format", ["convrot8", "float8", "qint8", "int8"])
def test_adapters_get_the_dense_models_gradients_or_an_error(format):
    original = get_peft_model(llama(), LoraConfig(target_modules=["q_proj", "down_proj"]))
    model = nl.quantize(copy.deepcopy(original), format, exclude="lm_head")
    losses = [one(IDS, labels=IDS).loss for one in (model, original)]
    if format == "int8":
        with pytest.raises(RuntimeError, match="int8 has no input gradient"):
            losses[0].backward()
        return
    sum(losses).backward()
    found, expected = (
        torch.cat([one.grad.flatten() for one in both.parameters() if one.requires_grad])
        for both in (model, original)
    )
    assert error(found, expected) < 0.1


@merges
@pytest.mark.parametrize("format", [*BACKENDS, "float8", "qfloat8"])
def test_a_merge_keeps_the_format_and_the_adapter(format, merge):
    model, layer, update = adapted(format, size=1)
    expected = layer.decode() + update
    with warnings.catch_warnings(action="error"):
        assert merge(model)[0] is layer and layer.format.name == format
    assert error(layer.decode(), expected) < {"w4a16": 0.1}.get(format, 0.03)


@merges
@pytest.mark.parametrize("format", ["w8a16", "codebook4", "qint8"])
def test_a_merge_that_loses_its_update_says_how_much(format, merge):
    model, layer, update = adapted(format, size=0.004, dtype=torch.bfloat16)
    before = layer.decode(torch.float32)
    with pytest.warns(UserWarning, match=r"nl\.dequantize\(model\)") as caught:
        merge(model)
    kept = ((layer.decode(torch.float32) - before) * update).sum() / update.square().sum()
    assert len(caught) == 1 and kept < 0.5
    assert int(re.search(r"kept (\d+)%", str(caught[0].message))[1]) == round(
        100 * float(kept.relu())
    )


@backends
def test_a_merge_after_dequantizing_is_lossless(format):
    model, layer, update = adapted(format, size=0.004)
    before = layer.decode()
    with warnings.catch_warnings(action="error"):
        nl.merge_lora(nl.dequantize(model))
    assert type(layer) is nn.Linear and error(layer.weight - before, update) < 1e-4


def test_any_small_write_that_is_lost_says_so():
    layer = nl.quantize(dense(dtype=torch.float32), "w8a16")
    with pytest.warns(UserWarning, match=r"w8a16 kept \d% of this change"):
        layer.weight.data += 2e-5 * torch.randn(48, 256)


@merges
@pytest.mark.parametrize("format", [*BACKENDS, "codebook2"])
def test_a_zero_adapter_changes_nothing(format, merge):
    model, layer, _ = adapted(format, size=0, dtype=torch.bfloat16)
    before = layer.decode()
    merge(model)
    assert torch.equal(layer.decode(), before)


@backends
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_unmerging_restores_the_base_exactly(format, options):
    if format == "int8" and options:
        pytest.skip("PEFT's DoRA cannot start from torchao's int8")
    model, layer, _ = adapted(format, size=1, **options)
    before, x = layer.decode(), tokens(32, 256, dtype=torch.float32)
    expected = model(x)
    for _ in range(2):
        model.merge_adapter()
        assert error(model(x), expected) < 0.15 < error(layer.decode(), before)
        with warnings.catch_warnings(action="error"):
            model.unmerge_adapter()
        assert torch.equal(layer.decode(), before) and torch.equal(model(x), expected)


def test_unmerging_from_a_weight_that_has_changed_warns():
    model, layer, update = adapted("convrot8", size=1)
    model.merge_adapter()
    layer.weight.data *= 2
    expected = layer.decode() - update
    with pytest.warns(UserWarning, match="does not restore the base"):
        model.unmerge_adapter()
    assert error(layer.decode(), expected) < 0.02


@pytest.mark.parametrize("format", ["convrot8", "qint8"])
def test_other_tuners_merge_too(format):
    base, x = nl.quantize(nn.Sequential(dense(dtype=torch.float32)), format), torch.randn(8, 256)
    before = base(x)
    model = get_peft_model(base, LoHaConfig(target_modules=["0"], init_weights=False, alpha=256))
    expected = model(x)
    assert error(model.merge_and_unload()(x), expected) < 0.03 < error(before, expected) / 3


@backends
@pytest.mark.parametrize("steps", ["qam", "aqm", "qadm", "aqdm"])
def test_an_adapter_on_a_square_conv1d_is_not_transposed(format, steps):
    model, config = gpt2(), LoraConfig(target_modules=["attn.c_proj"], init_lora_weights=False)
    for step in steps[:-1]:
        model = {
            "q": lambda model: nl.quantize(model, format),
            "a": lambda model: get_peft_model(model, config),
            "d": nl.dequantize,
        }[step](model)
    expected = model.h[0].attn.c_proj(x := torch.randn(32, 64))
    assert error(nl.merge_lora(model).h[0].attn.c_proj(x), expected) < 0.15


def test_watching_for_adapters_does_not_break_a_graph():
    class Slicing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(dense(256, 256), nn.ReLU(), dense())

        def forward(self, x):
            return nn.Sequential(*self.layers[:2])(x)

    model, x = nl.quantize(Slicing(), "convrot8"), tokens(2, 256)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_all_linear_passes_over_the_filters_of_a_convolution():
    base = nl.quantize(
        nn.Sequential(nn.Conv2d(16, 16, 1), nn.Linear(16, 16)), "w8a16", convolutions=True
    )
    expected = base(x := torch.randn(1, 16, 2, 16))
    model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    assert torch.equal(model(x), expected)
    assert {key.split(".")[2] for key, one in model.named_parameters() if one.requires_grad} == {
        "1"
    }


@pytest.mark.parametrize("format", ["convrot8", "codebook4", "w4a16"])
def test_a_model_prepared_for_kbit_training_runs_and_saves(format, tmp_path):
    """PEFT widens every bf16 parameter to fp32 in place, a codebook's row norms included."""
    model = nl.quantize(llama().bfloat16(), format)
    expected = model(IDS).logits
    prepare_model_for_kbit_training(model)
    assert error(model(IDS).logits, expected) < 0.03
    nl.save(model, tmp_path / "m.safetensors")
    assert torch.equal(nl.load(llama(), tmp_path / "m.safetensors")(IDS).logits, model(IDS).logits)
