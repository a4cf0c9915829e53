"""Every op and layer takes the one path: its plan is made once, and serves only calls like it."""

import gc
from collections import OrderedDict
from functools import cache

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import narrowlab as nl
from narrowlab.numerics import hadamard
from narrowlab.ops import entry
from narrowlab.ops.dispatch import FallbackWarning, Op, trace
from narrowlab.ops.elementwise.residual import gated_residual
from narrowlab.ops.elementwise.rope import norm_rope
from narrowlab.ops.survey import examples
from narrowlab.runtime import launcher
from narrowlab.runtime.plan import Launch, replaced, tensors_in
from support import NAMES, dense, error, quantized, tokens

K = 256
LAYERS = [
    "convrot8",
    "convrotint4",
    "convrot4",
    "w8a8fp8",
    "w4a16",
    "w8a16",
    "codebook4",
    "codebook4a4",
]


@pytest.fixture
def planned(monkeypatch):
    """Calls a function, and says whether that made any plan."""
    made, builder = [], entry.PlanBuilder
    monkeypatch.setattr(entry, "plans", OrderedDict())
    monkeypatch.setattr(entry, "PlanBuilder", lambda *given: made.append(1) or builder(*given))

    def planned(function, *arguments, **options):
        made.clear()
        function(*arguments, **options)
        return bool(made)

    return planned


def public_ops(device, dtype=torch.bfloat16):
    """Each takes (2, K) x, a (K,) vector that stands for a bias, and perhaps `out`."""
    ops, w4 = nl.ops, nl.ops.quantize_weight(tokens(K, K, device=device))
    book = w4.codes.flatten(), torch.rand(K, device=device), torch.randn(16, device=device)
    ffn = nl.QuantFFN(*[dense(K, K, device=device, dtype=dtype)] * 2, "gelu")
    turns = torch.ones(1, 2, K // 2, dtype=torch.complex64, device=device)
    sizes = {"bits": 4, "out_features": K, "in_features": K}

    def with_bias(layer, bias):
        layer._parameters["bias"] = bias
        return layer

    def layer(name):
        layer = quantized(dense(K, K, device=device, dtype=dtype), name)
        return lambda x, bias: with_bias(layer, bias)(x)

    return {
        "adaln": lambda x, bias, **out: ops.adaln(x, None, bias, **out),
        "gelu": lambda x, bias, **out: ops.gelu(x, inv_s=bias, out_format="fp8", **out),
        "swiglu": lambda x, bias, **out: ops.swiglu(x, x, inv_s=bias, out_format="nvfp4", **out),
        "quantize": lambda x, bias, **out: ops.quantize(
            x, inv_s=bias, out_format="convrot8", **out
        ),
        "split_modulation": lambda x, bias, **out: ops.split_modulation(
            x[:, None], (x[0] if bias is None else bias)[None].expand(1, K), **out
        ),
        "weight_only_linear": lambda x, bias, **out: ops.weight_only_linear(x, w4, bias, **out),
        "matmul_packed_weight": lambda x, bias, **out: ops.matmul_packed_weight(
            x, *book, bias=bias, **sizes, **out
        ),
        "ffn": lambda x, bias, **out: with_bias(ffn.up, bias) and ffn(x, **out),
        "gated_residual": lambda x, bias: gated_residual(x[None], x[None], book[1], bias, 1e-5),
        "norm_rope": lambda x, bias: norm_rope(
            x[None, :, None], book[1] if bias is None else bias, turns, 1e-5
        ),
    } | {name: layer(name) for name in LAYERS}


PUBLIC = list(public_ops("cpu"))
WITH_OUT = PUBLIC[:8]
public_ops = cache(public_ops)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_second_call_reuses_its_plan_and_a_different_one_does_not(name, device, planned):
    call, (x, other), bias = (
        public_ops(device)[name],
        tokens(2, 2, K, device=device),
        tokens(K, device=device),
    )
    assert planned(call, x, bias) and not planned(call, other, bias.clone())
    assert planned(call, x.T.contiguous().T, bias)
    assert planned(public_ops(device, torch.float16)[name], x.half(), bias.half())
    assert planned(call, x, None) or name == "split_modulation"  # whose table is then a row of x
    if device.type != "cpu":
        assert planned(public_ops(torch.device("cpu"))[name], x.cpu(), bias.cpu())
    with pytest.raises(ValueError, match="is on meta"):
        call(x, bias.to("meta"))
    assert not planned(call, x, bias)


@pytest.mark.parametrize("title", examples(tokens(K, K)))
def test_so_does_each_op_inside_them(title, device, planned):
    def call(x, change=lambda one: one):
        op, *arguments = examples(x)[title]
        return planned(op, *replaced(arguments, torch.Tensor, change))

    x, other = tokens(2, K, K, device=device)
    assert call(x) and not call(other)
    assert call(x, lambda one: torch.stack([one, one], -1)[..., 0])
    assert call(x, lambda one: one.to("meta") if device.type == "cpu" else one.cpu())


def test_the_examples_have_every_op():
    everywhere = {one for one in gc.get_objects() if type(one) is Op and one.name != "negate"}
    listed = {op for op, *_ in examples(tokens(K, K)).values()}
    assert {one.reference for one in everywhere} == {one.reference for one in listed}


@pytest.mark.parametrize("name", WITH_OUT)
def test_a_write_through_out_counts_for_autograd(name, device):
    call, x = public_ops(device)[name], tokens(2, K, device=device)
    out = call(x, None)
    for _ in range(3):
        before = [one._version for one in tensors_in(out)]
        assert call(x, None, out=out) is out
        assert all(one._version > old for one, old in zip(tensors_in(out), before, strict=True))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", PUBLIC)
def test_a_recorded_graph_is_right_on_a_new_input(name, device):
    (x, other), bias = tokens(2, 2, K, device=device), tokens(K, device=device)

    def call(x):
        return tensors_in(public_ops(device)[name](x, bias))[0]

    expected = call(other)
    for graph in (torch.jit.trace(call, x, check_trace=False), make_fx(call)(x)):
        assert torch.equal(graph(other), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_bad_bias_never_reaches_a_kernel(name, device):
    layer, x = quantized(dense(device=device), name), tokens(3, K, device=device)
    expected, bias = layer(x), layer.bias
    elsewhere = bias.to("meta" if device.type == "cpu" else "cpu")
    for bad, message in [
        (bias[:7], r"shape \(48,\)"),
        (elsewhere, "bias is on"),
        (bias.int(), "int32"),
    ]:
        layer.bias = torch.nn.Parameter(bad, False)
        for given in [x] + [nl.ops.quantize(x, out_format=layer.input_format)] * bool(
            layer.input_format
        ):
            with pytest.raises(RuntimeError, match=message):
                layer(given)
    for odd in (bias.repeat_interleave(2)[::2], torch.cat([bias[:1], bias])[1:], bias.double()):
        layer.bias = torch.nn.Parameter(odd, False)
        assert error(layer(x), expected) < 2**-8


@pytest.mark.parametrize("name", LAYERS)
def test_stored_tensors_may_have_any_strides_but_no_other_size(name, device):
    layer, x = quantized(dense(device=device), name), tokens(3, K, device=device).requires_grad_()

    def results():
        y = layer(x)
        return y, *torch.autograd.grad(y.sum(), x), layer.weight + 0

    expected = results()
    for tensor in layer.tensors.values():
        tensor.data = torch.stack([tensor, tensor], -1)[..., 0]
    assert all(map(torch.equal, results(), expected))
    max(layer.tensors.values(), key=torch.numel).resize_(5)
    for use in (lambda: layer(x.detach()), lambda: layer.weight + 0):
        with pytest.raises(RuntimeError, match=rf"{name} layer's \w+ must be .* not .*\(5,\)"):
            use()


def test_the_oldest_plan_makes_room(planned, monkeypatch):
    monkeypatch.setattr(entry, "MOST_PLANS", 2)
    made = [planned(nl.ops.gelu, tokens(rows, 8)) for rows in (1, 2, 3, 2, 1)]
    assert made == [True, True, True, False, True]


def test_with_no_compiler_one_warning_says_why_calls_cost_more(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(entry, "launcher", launcher.IN_PYTHON)
    with pytest.warns(FallbackWarning, match="costs the host more.*no-such-compiler"):
        entry._launch_from_cpp.__wrapped__()
    assert entry.launcher is launcher.IN_PYTHON


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [3, 2500])
def test_both_launchers_run_the_same_kernels(name, rows, monkeypatch):
    layer, x = quantized(dense(K, 1024, device="cuda"), name), tokens(rows, K, device="cuda")
    layer(x)
    with trace(keep_runs=True) as ran:
        expected = layer(x)
    ((plan, _),) = ran.runs
    assert Launch in map(type, plan.steps) and "reference" not in str(ran)
    with monkeypatch.context() as patch:
        patch.setattr(entry.Entry, "_run_in_python", None)  # a repeat never leaves the C++
        assert torch.equal(layer(x), expected)
    monkeypatch.setattr(entry, "launcher", launcher.IN_PYTHON)
    assert torch.equal(layer(x), expected)


@pytest.mark.gpu
def test_a_kept_rotation_is_never_in_the_memory_pool_of_its_first_caller():
    dtype, device = torch.float16, torch.device("cuda", 0)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        made = hadamard.matrix(4, dtype, device)
    assert not pool.snapshot() and torch.equal(made @ made, torch.eye(4).to(made))
