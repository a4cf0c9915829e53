import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model

import narrowlab as nl
from narrowlab.nn.linear import QuantLinear
from support import error, mlp, tokens


def config(**options):
    return LoraConfig(r=8, target_modules=["0", "2"], **options)


def test_an_adapter_on_a_quantized_base_lowers_its_loss_and_merges(device):
    model = get_peft_model(nl.quantize(mlp(device, torch.float32), "convrot8"), config())
    x, target = (tokens(16, k, device=device, dtype=torch.float32) for k in (256, 48))
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.01)

    def loss(model):
        return (model(x) - target).square().mean()

    first = loss(model).item()
    for _ in range(30):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    assert loss(model) < 0.5 * first
    assert loss(nl.merge_lora(model)) < 0.5 * first


def test_injected_adapters_merge_too():
    model, x = inject_adapter_in_model(config(init_lora_weights=False), mlp()), tokens(8, 256)
    nl.quantize(model, "convrot8")  # after the adapters, which must stay as they are
    assert not isinstance(model[0].lora_A["default"], QuantLinear)
    expected = model(x)
    assert nl.merge_lora(model) is model and type(model[0]) is QuantLinear
    assert error(model(x), expected) < 0.03


def test_a_merge_that_would_lose_something_raises():
    base = nl.quantize(mlp(), "convrot8")
    with pytest.raises(ValueError, match="no LoRA adapter"):
        nl.merge_lora(base)
    model = get_peft_model(base, config())
    model.add_adapter("second", config())
    with pytest.raises(ValueError, match="inactive adapter 'second'"):
        nl.merge_lora(model)
    model.delete_adapter("second")
    base[2].lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        nl.merge_lora(model)
    assert not base[0].merged
