"""The grouped kernels against their reference."""

import pytest
import torch

from narrowlab.formats.registry import BY_NAME
from narrowlab.formats.weight_only import packed
from narrowlab.nn.quantized import encode
from narrowlab.ops import experts
from narrowlab.ops.dispatch import trace
from narrowlab.ops.experts import Gate, Mixture, Stack, reference
from support import error, tokens

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = ["w4a16", "int4g32", "int4g128", "w8a16", "convrot8"]
KERNELS = ["unsorted", "mma", "tiled"]
SWIGLU, CLAMPED = Gate("swiglu"), Gate("clamped", 1.702, 1.5)
gpu = pytest.mark.gpu


def stack(name, rows, k, has_bias, device, dtype):
    weight = tokens(rows, k, device=device, dtype=dtype) / k**0.5
    bias = tokens(rows, device=device, dtype=dtype) / 4 if has_bias else None
    if name == "dense":
        return Stack(weight, bias)
    tensors = encode(format := BY_NAME[name], weight)
    if name != "convrot8":
        return Stack(packed(tensors), bias)
    return Stack(format.codec.matrix(tensors, k), bias, format.block_size(k))


def call(name, m, count=6, top_k=2, width=256, inner=128, gate=SWIGLU, device="cuda", dtype=BF16):
    """As gpt-oss's, a clamped gate comes with biases."""
    rest, (up, _, down) = (gate == CLAMPED, device, dtype), name.partition("+")
    up, down = (
        stack(up, 2 * count * inner, width, *rest),
        stack(down or up, count * width, inner, *rest),
    )
    shares, chosen = torch.randn(m, count).softmax(1).to(device).topk(top_k)
    x = tokens(m, width, device=device, dtype=dtype)
    return [x, chosen, shares, Mixture(count, up, down, gate), None]


def check(arguments, impl):
    y = experts.mix(*arguments, impl=impl)
    is_int8 = arguments[3].down.rotation > 1  # where a last bit can move a code
    assert error(y, reference.mix(*arguments)) < (0.015 if is_int8 else 0.008)
    return y


@pytest.mark.parametrize("name", [*FORMATS, "dense"])
def test_the_cpu_loops_over_its_kernels(name):
    check(call(name, 5, width=160, inner=96, gate=CLAMPED, device="cpu"), "looped")


@gpu
@pytest.mark.parametrize("impl", KERNELS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_kernel_takes_each_format(name, impl):
    for m in (1, 11):
        check(call(name, m), impl)


@gpu
@pytest.mark.parametrize("impl", KERNELS)
@pytest.mark.parametrize("name", ["w4a16", "int4g32", "int4g128", "convrot8+w8a16"])
def test_gpt_oss_has_biases_a_clamp_and_widths_that_fill_no_tile(name, impl):
    arguments = call(name, 7, 3, 3, 160, 96, CLAMPED, dtype=FP16)
    arguments[2], arguments[4] = arguments[2].half(), torch.randn_like(arguments[0]) / 4
    check(arguments, impl)


@gpu
@pytest.mark.parametrize(("m", "impl"), [(2, "unsorted"), (9, "mma"), (70, "mma")])
def test_dense_stacks_are_streamed(m, impl):
    check(call("dense", m, gate=Gate("geglu")), impl)


@gpu
@pytest.mark.parametrize("m", [20, 45, 70, 120, 200])
@pytest.mark.parametrize("name", ["w4a16", "convrot8"])
def test_every_size_of_tile(name, m):
    check(call(name, 2 * m, count=4), "tiled")


@gpu
@pytest.mark.parametrize(("m", "impl"), [(3, "unsorted"), (21, "mma"), (150, "tiled")])
def test_an_expert_may_have_all_the_tokens_or_none_and_a_token_no_expert(m, impl):
    arguments = call("int4g128", m, count=40, top_k=3)
    chosen = arguments[1]
    chosen[:, 0], chosen[::2, 1], chosen[1] = 39, 40, -1
    arguments[2][1] = torch.nan
    torch.full((2**22,), 0x7F, dtype=torch.uint8, device="cuda")
    y = check(arguments, impl)
    assert not y[1].any() and torch.equal(y, experts.mix(*arguments, impl=impl))
    chosen.fill_(40)
    assert not experts.mix(*arguments, impl=impl).any()


@gpu
@pytest.mark.parametrize("impl", KERNELS)
def test_a_token_gets_the_same_bits_wherever_it_stands(impl):
    x, chosen, shares, *rest = call("w4a16", 40)
    flipped = experts.mix(x.flip(0), chosen.flip(0), shares.flip(0), *rest, impl=impl)
    assert torch.equal(flipped.flip(0), experts.mix(x, chosen, shares, *rest, impl=impl))


@gpu
@pytest.mark.parametrize(("m", "impl"), [(1, "unsorted"), (8, "mma"), (64, "tiled")])
def test_long_rows_and_eight_choices(m, impl):
    arguments = call("w4a16", m, count=16, top_k=8, width=1152, inner=768 if m == 1 else 128)
    with trace() as ran:
        check(arguments, "auto")
    assert ran.chosen["experts"].name == impl


@gpu
@pytest.mark.parametrize("impl", [*KERNELS, "reference"])
def test_a_graph_replays_other_routings(impl):
    arguments = call("w4a16", 9)
    experts.mix(*arguments, impl=impl)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts.mix(*arguments, impl=impl)
    for old, new in zip(arguments[:3], call("w4a16", 9), strict=False):
        old.copy_(new)
    graph.replay()
    assert error(y, check(arguments, impl)) <= 0.004 * (impl == "reference")


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(128, 8), (8, 2), (60, 60)])
def test_the_choice_is_softmax_and_top_k_with_ties_to_the_first(count, top_k, renormalizes, device):
    logits = tokens(6, count, device=device)
    logits[1], logits[2, ::2], logits[3, 1] = 0, -torch.inf, 200
    chosen, shares = experts.choose(logits, top_k, renormalizes)
    expected = logits.float().softmax(1).topk(top_k).values
    expected /= expected.sum(1, keepdim=True) if renormalizes else 1
    assert torch.allclose(shares, expected, rtol=1e-4, atol=1e-8)
    assert torch.equal(chosen, logits.sort(descending=True, stable=True).indices[:, :top_k])
    logits[4, :3] = torch.nan
    chosen, shares = experts.choose(logits, top_k, renormalizes)
    assert shares[4].isnan().all() and len({*chosen[4].tolist()} & {*range(count)}) == top_k
