"""Hazards in what is done with a layer: moving, training, compiling and saving it."""

import tempfile
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from narrowlab.bench import layers, state
from narrowlab.bench.executed import eager
from narrowlab.bench.runner import Skipped, transport
from narrowlab.convert.checkpoint import load, save
from narrowlab.convert.quantize import quantize
from narrowlab.hazards.subject import (
    ROWS,
    K,
    N,
    Subject,
    expect,
    expect_close,
    expect_equal,
)
from narrowlab.integrations.peft import merge_lora


def life_cycle(subject: Subject) -> str:
    layer, x = subject.example()
    expected = layer(x)
    subject.trying = "after another layer is converted (keep state in the tensors, not in self)"
    other = subject.converted(subject.dense(sigma=1))
    expect_equal(layer(x), expected)
    subject.trying = "after a deep copy, casts and a move"
    moved = deepcopy(layer).half().cpu().to(subject.device, torch.bfloat16)
    expect_equal(moved(x), expected)
    subject.trying = "after loading its state_dict into another layer"
    other.load_state_dict(layer.state_dict())
    expect_equal(other(x), expected)
    return "layers are independent, and survive copies, casts, moves and state_dict"


def modes(subject: Subject) -> str:
    dense, x, upstream = subject.dense(), subject.random(ROWS, K), subject.random(ROWS, N)
    subject.trying = "in inference_mode"
    with torch.inference_mode():
        layer = subject.converted(dense)
        expected = layer(x)
    subject.trying = "under autocast"
    with torch.autocast(subject.device.type, torch.bfloat16):
        expect_equal(layer(x.float()), expected)
    subject.trying = "the gradient, under checkpointing"
    gradient = layers.input_gradient(
        lambda layer, x: checkpoint(layer, x, use_reentrant=False), layer, x, upstream
    )
    expect_equal(gradient, upstream.float() @ layers.decoded_weight(layer))
    return "inference_mode, autocast, the input gradient and checkpointing"


def compiles(subject: Subject) -> str:
    """The compiler sees one opaque op, so its backend has nothing to add but time."""
    layer = subject.example()[0]
    # A new code object each time, or checking a ninth format would pass the limit on recompiles.
    forward = FunctionType(eager.__code__.replace(), globals())
    whole = torch.compile(forward, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (1, ROWS):
        x = subject.random(rows, K)
        expect_equal(whole(layer, x), layer(x))
    return "one whole graph, equal to eager"


def adapters(subject: Subject) -> str:
    if not find_spec("peft"):
        raise Skipped("it needs peft; run pip install peft")
    import peft

    tolerance, x = subject.tolerance(), subject.random(ROWS, K)
    base = subject.converted(nn.Sequential(subject.dense(K, K), subject.dense()))
    config = peft.LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    subject.trying = "training a LoRA"
    with torch.enable_grad():
        model(x).float().square().sum().backward()
    trained = [one.grad for one in model.parameters() if one.requires_grad]
    expect(all(one.any() and one.isfinite().all() for one in trained), "a gradient is 0 or NaN")
    subject.trying = "merging a LoRA"
    with torch.no_grad():
        unmerged = base[0](x)
        expect_close(merge_lora(model).get_submodule("0")(x), unmerged, 2 * tolerance)
    return "a LoRA trains on top, and merges"


def structure(subject: Subject) -> str:
    tolerance, x = subject.tolerance(), subject.random(ROWS, K, dtype=torch.float32)
    dense = subject.dense(dtype=torch.float32)
    subject.trying = "a weight stored transposed, as in GPT-2"
    transposed = layers.frozen_linear(dense.weight.T.contiguous().T, dense.bias)
    expect_equal(subject.converted(transposed)(x), subject.converted(dense)(x))
    subject.trying = "a module that reads .weight"
    layer = quantize(deepcopy(dense), subject.format)
    expect_close(x @ layer.weight.T, x @ dense.weight.T, tolerance)
    return "transposed weights, and modules that read .weight"


def files(subject: Subject) -> str:
    layer, x = subject.example()
    with tempfile.TemporaryDirectory() as folder:
        save(layer, path := Path(folder, "layer.safetensors"))
        loaded = load(nn.Linear(K, N, device="meta"), path, formats=[subject.format])
    expect_equal(loaded.to(subject.device)(x), layer(x))
    return "nl.save, and nl.load into an empty skeleton"


def global_state(subject: Subject) -> str:
    def generators() -> list[list[int]]:
        on_gpu = [torch.cuda.get_rng_state()] if subject.device.type == "cuda" else []
        return [one.tolist() for one in (torch.get_rng_state(), *on_gpu)]

    flags, seeds = [read() for read, _ in state.FLAGS], generators()
    layer, x = subject.example()
    layer(x)
    expect([read() for read, _ in state.FLAGS] == flags, "it changes one of torch's settings")
    expect(generators() == seeds, "it uses the global generator; give it a torch.Generator")
    return "torch's settings and generators are left alone"


def travels(subject: Subject) -> str:
    subject.trying = "pickling it (a study would need isolate=False)"
    transport.dumps(subject.format)
    return "it can be sent to a study's worker"


def launch(subject: Subject) -> str:
    subject.require_cuda()
    (layer, x), side = subject.example(), torch.cuda.Stream()
    subject.trying = "on a side stream"
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first = layer(x)
    side.synchronize()
    expect_equal(first, layer(x))
    # A capture that fails on a wait can leave torch's allocator stuck, so look for one first.
    subject.trying = "a CUDA graph cannot wait for the GPU, as .item() does"
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x)
    finally:
        torch.cuda.set_sync_debug_mode(before)
    subject.trying = "a CUDA graph replayed on new input"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.copy_(subject.random(ROWS, K))
    graph.replay()
    expect_equal(y, layer(x))
    return "a side stream and a replayed CUDA graph equal eager"
