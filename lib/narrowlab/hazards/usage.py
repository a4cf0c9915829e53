"""Hazards in what is done with a layer: moving, training, compiling and saving it."""

import pickle
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from narrowlab.bench import layers, state
from narrowlab.bench.executed import eager
from narrowlab.bench.runner import transport
from narrowlab.convert.checkpoint import load, save
from narrowlab.hazards.subject import (
    ROWS,
    K,
    Subject,
    expect,
    expect_close,
    expect_refusal,
    same_state,
)


def life_cycle(subject: Subject) -> str:
    layer, x = subject.example()
    expected, before = layer(x), deepcopy(layer)
    subject.trying = "after another layer is converted (keep state in the tensors, not in self)"
    other = subject.converted(subject.dense(sigma=1))
    subject.expect_same(layer(x), expected)
    subject.trying = "after loading its state_dict, through safetensors, into another layer"
    other.load_state_dict(safetensors.load(safetensors.save(layer.state_dict())))
    subject.expect_same(other(x), expected)
    subject.trying = "after casts and moves"
    layer.half().type(torch.float32).to("cpu", torch.float16).to(subject.device)
    dtypes = {layer.weight.dtype, layer.bias.dtype, layer(x.half()).dtype}
    expect(dtypes == {torch.float16}, f"the layer has the types {dtypes}")
    for key, tensor in before.tensors.items():
        is_same = layer.tensors[key].dtype == tensor.dtype and torch.equal(
            layer.tensors[key], tensor
        )
        expect(is_same, f"its {key} have changed")
    subject.trying = "a copy, after the original has changed"
    copies = [
        deepcopy(before),
        *([pickle.loads(pickle.dumps(before))] if subject.is_built_in else []),
    ]
    before.weight = torch.zeros(subject.n, K)
    for copy in copies:
        subject.expect_same(copy(x), expected)
    return "layers are independent, and survive copies, casts, moves and state_dict"


def stored_tensors(subject: Subject) -> str:
    layer, x = subject.example()
    expected, whole = layer(x), layer.state_dict()
    views = {
        "column shards": lambda one: torch.stack([one, one], -1)[..., 0],
        "transposed copies": lambda one: one.t().contiguous().t() if one.ndim == 2 else one,
        "unaligned": lambda one: torch.cat([one.flatten()[:1], one.flatten()])[1:].view(one.shape),
    }
    for kind, view in views.items():
        subject.trying = f"stored tensors that are {kind}, loaded with assign=True"
        other = subject.converted(subject.dense()).to("meta")
        other.load_state_dict({key: view(one) for key, one in whole.items()}, assign=True)
        subject.expect_same(other(x), expected)
    before = deepcopy(layer)
    for name, tensor in layer.named_parameters():
        if name == "bias" or not tensor.ndim:
            continue
        subject.trying = f"{name} cut short, or in another type"
        for wrong in (tensor[:-1], tensor.to(torch.float64)):
            refused = partial(layer.load_state_dict, whole | {name: wrong}, assign=True)
            expect_refusal(refused, "should be")
        expect(same_state(layer, before), "the layer has changed")
    return "strided stored tensors give the same result, and wrong ones are refused"


def modes(subject: Subject) -> str:
    dense, x, upstream = subject.dense(), subject.random(ROWS, K), subject.random(ROWS, subject.n)
    subject.trying = "training a layer that was made in inference_mode"
    with torch.inference_mode():
        made = subject.converted(layers.frozen_linear(dense.weight))
        inferred = made(x)
    subject.expect_same(_gradient(made, x, upstream)[0], inferred)
    subject.trying = "under autocast"
    layer = subject.converted(dense)
    with torch.autocast(subject.device.type, torch.bfloat16):
        y, wide = _gradient(deepcopy(layer).float(), x.float(), upstream)
    subject.expect_same(y, layer(x))
    expect((y.dtype, wide.dtype) == (x.dtype, torch.float32), "the output or gradient is mistyped")
    subject.trying = "the gradients"
    layer.bias.requires_grad_()
    saved: list[Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        layer(x.detach().requires_grad_())
    expect({*map(id, saved)} == {*map(id, layer.tensors.values())}, "more is kept than its tensors")
    with torch.enable_grad():
        layer(x).relu_().neg_()  # outputs can be changed in place
    exact = upstream.float() @ layer.decode(torch.float32)
    expect_close(_gradient(layer, x, upstream)[1], exact, layers.KERNEL_TOLERANCE)
    subject.expect_same(layer.bias.grad, upstream.sum(0))
    subject.trying = "the gradient, under checkpointing"
    model = subject.converted(subject.mlp())
    for reentrant in (False, True):
        found = _gradient(partial(checkpoint, model, use_reentrant=reentrant), x, upstream)[1]
        subject.expect_same(found, _gradient(model, x, upstream)[1])
    return "inference_mode, autocast, the gradients and checkpointing"


def _gradient(forward: Any, x: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the gradient for `x`."""
    with torch.enable_grad():
        (y := forward(x := x.detach().requires_grad_())).backward(upstream)
    assert x.grad is not None
    return y, x.grad


def compiles(subject: Subject) -> str:
    """The compiler sees one opaque op, so by default no backend is run: it would only add time."""
    layer, graphs = subject.example()[0], []

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend(subject.backend)(graph, inputs)

    # A new code object each time, or checking a ninth format would pass the limit on recompiles.
    forward = FunctionType(eager.__code__.replace(), globals())
    whole = partial(torch.compile(forward, backend=backend, fullgraph=True), layer)
    for rows in (1, 2, 3, 5, 8, 16, 17, 33, 64, 100):
        subject.trying = f"a batch of {rows}"
        x, upstream = subject.random(rows, 2, K), subject.random(rows, 2, subject.n)
        for pair in zip(_gradient(whole, x, upstream), _gradient(layer, x, upstream), strict=True):
            subject.expect_same(*pair)
    expect(1 <= len(graphs) <= 2, f"ten batch sizes made {len(graphs)} graphs")
    subject.trying = "without a gradient"
    with torch.no_grad():
        subject.expect_same(whole(x), layer(x))
    return "whole graphs for ten batch sizes, equal to eager"


def files(subject: Subject) -> str:
    model, x = subject.converted(subject.mlp()), subject.random(ROWS, K)
    wrong = subject.mlp()
    wrong[2] = subject.dense(2 * subject.n)
    before = deepcopy(wrong)
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder, "m.safetensors"))
        fill = partial(load, path=path, formats=[subject.format])
        for skeleton in (subject.mlp().to("meta", torch.float32), subject.mlp()):
            loaded = fill(skeleton).to(subject.device)
            expect(same_state(loaded, model), "the loaded tensors differ")
            subject.expect_same(loaded(x), model(x))
        subject.trying = "a file for another model, and a truncated one"
        expect_refusal(partial(fill, wrong), f"{path.name}: it is for another model: layer '2'")
        path.write_bytes(path.read_bytes()[:-10])
        expect_refusal(partial(fill, wrong), f"{path.name}: truncated")
    expect(same_state(wrong, before), "the model has changed")
    return "nl.save and nl.load, bit for bit; a file that does not fit changes nothing"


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
