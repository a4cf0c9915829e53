"""Hazards in a whole model: its structure, its adapters, and code that walks through it."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from narrowlab.bench import layers
from narrowlab.bench.error import relative_error
from narrowlab.convert.planning import plan
from narrowlab.convert.quantize import quantize
from narrowlab.hazards.subject import (
    ROWS,
    K,
    Subject,
    expect,
    expect_close,
    expect_refusal,
    require,
    same_state,
)
from narrowlab.integrations.peft import merge_lora
from narrowlab.nn.storage import resident_bytes, stored_bytes


def structure(subject: Subject) -> str:
    x, dense = subject.random(ROWS, K, dtype=torch.float32), subject.dense(dtype=torch.float32)
    subject.trying = "a weight stored transposed, as in GPT-2"
    transposed = layers.frozen_linear(dense.weight.T.contiguous().T, dense.bias)
    subject.expect_same(subject.converted(transposed)(x), subject.converted(dense)(x))
    subject.trying = "tied weights"
    tied = nn.Sequential(nn.Embedding.from_pretrained(dense.weight), deepcopy(dense), dense)
    table = plan(tied, subject.format)
    expect(list(table.status) == ["skipped", "converted", "skipped"], f"the plan is {table}")
    before = resident_bytes(tied)
    expect(resident_bytes(quantize(tied, subject.format)) < before, "the model has not shrunk")
    subject.trying = "running nl.quantize twice"
    expect(same_state(deepcopy(tied), quantize(tied, subject.format)), "the model has changed")
    subject.trying = "a module that reads .weight"
    original = nn.TransformerEncoderLayer(K, 4, K, batch_first=True).eval().to(subject.device)
    model, batch = quantize(deepcopy(original), subject.format), x[:10].view(2, 5, K)
    with torch.inference_mode():
        error = relative_error(inferred := model(batch), original(batch))
    expect(0 < error <= subject.tolerance, f"the error is {error:.2%}")
    with torch.enable_grad():
        expect_close(model(batch.clone().requires_grad_()), inferred, 0.2 * subject.tolerance)
    for poison in (torch.nan, -torch.inf):
        subject.trying = f"a weight that holds {poison}"
        (bad := subject.mlp()).get_parameter("2.weight")[3, 4] = poison
        expect_refusal(partial(quantize, bad, subject.format), "weight of 2 holds NaN or infinity")
        expect(type(bad[0]) is type(bad[2]) is nn.Linear, "a layer was converted")
    return "transposed, tied and bad weights, modules that read .weight, and a second conversion"


def walkers(subject: Subject) -> str:
    model = subject.converted(nn.Sequential(subject.dense(K, bias=False), *subject.mlp()))
    x, parameters = subject.random(ROWS, K), list(model.parameters())
    expect(stored_bytes(parameters) == resident_bytes(model), "parameters() misses some of it")
    expect(not any(one.requires_grad for one in parameters), "it is not frozen")
    expect(parameters[0].dtype == x.dtype, f"its first parameter is {parameters[0].dtype}")
    expect(model.state_dict()["0.weight"].shape[1] == K, "a state dict does not show its K")
    require("accelerate")
    from accelerate import cpu_offload

    for with_buffers in (False, True):
        subject.trying = f"accelerate.cpu_offload with offload_buffers={with_buffers}"
        offloaded = cpu_offload(deepcopy(model), x.device, offload_buffers=with_buffers)
        for _ in range(2):
            subject.expect_same(offloaded(x), model(x))
        expect(all(one.is_meta for one in offloaded.parameters()), "some of it stays behind")
    return "parameters() and state_dict() show the frozen weight, and accelerate offloads it"


def adapters(subject: Subject) -> str:
    require("peft")
    import peft

    def adapted(**options: Any) -> tuple[Any, Any]:
        base = subject.converted(subject.mlp())
        config = peft.LoraConfig(r=4, target_modules=["0", "2"], **options)
        return peft.get_peft_model(base, config), base[0]

    x, (model, first) = subject.random(ROWS, K), adapted(init_lora_weights=False)
    subject.trying = "training a LoRA"
    with torch.enable_grad():
        model(x).float().square().sum().backward()
    trained = [one.grad for one in model.parameters() if one.requires_grad]
    expect(len(trained) == 4, f"{len(trained)} tensors train")
    expect(all(one.any() and one.isfinite().all() for one in trained), "a gradient is 0 or NaN")
    subject.trying = "merging and unmerging a LoRA"
    before = deepcopy(model)
    model.merge_adapter()
    model.unmerge_adapter()
    expect(same_state(model, before), "the base has changed")
    merges: list[Any] = [merge_lora, lambda model: model.merge_and_unload(safe_merge=True)]
    for merge in merges:
        subject.trying = "merging a LoRA"
        model, first = adapted(init_lora_weights=False)
        weight, unmerged = first.weight + first.get_delta_weight("default"), first(x)
        merged = merge(model)[0]
        expect(merged.format is subject.format, "the layer has lost its format")
        subject.expect_usual(merged.weight, weight)
        expect_close(merged(x), unmerged, subject.tolerance * (1 if subject.is_built_in else 2))
        subject.trying = "merging a LoRA of zeros"
        model, first = adapted()
        before = deepcopy(first.base_layer)
        expect(same_state(merge(model)[0], before), "the layer has changed")
    return "a LoRA trains on top, merges, and unmerges exactly"
