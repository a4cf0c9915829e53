import math

import pytest
import torch

import narrowlab as nl
from narrowlab.numerics import hadamard, packing
from narrowlab.ops.dispatch import trace
from narrowlab.ops.entry import Entry
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm
from support import dense, tokens

pytestmark = pytest.mark.gpu


def operands(bits, m, k, n):
    def below(limit, rows=n):
        return torch.randint(0, limit, (rows, k), dtype=torch.uint8, device="cuda")

    if bits == "int8":
        encoding, codes, bits = bits, below(256).view(torch.int8), 8
    elif bits == "ternary":
        encoding, codes, bits = bits, packing.pack_trits(below(3)), 2
    else:
        encoding, codes = "packed", packing.pack_bits(below(2**bits - 1), bits)
    ratios = torch.rand(n, k // math.gcd(k, 128), device="cuda") * 127 / (2 ** (bits - 1) - 1)
    a_scales, b_scales = (torch.rand(size, device="cuda") for size in (m, n))
    weight = Matrix(encoding, k, codes, b_scales, None, ratios if bits < 8 else None, bits)
    return Matrix("int8", k, below(256, m).view(torch.int8), a_scales), weight


def plan_layer(plan, x, rotation, *rest):
    return scaled_gemm.plan(plan, quantize_tokens.plan(plan, x, "int8", rotation), *rest)


def assert_exact(impl, *arguments):
    assert torch.equal(*(scaled_gemm(*arguments, impl=one) for one in (impl, "reference")))


@pytest.mark.parametrize("bits", ["ternary", *range(2, 9), "int8"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 96, 1), (16, 4224, 37), (7, 12288, 1030)])
def test_few_tokens_give_the_bits_of_the_reference(bits, m, k, n):
    arguments = operands(bits, min(m, 8) if bits == "int8" else m, k, n)
    assert_exact("gemv", *arguments, None, torch.float32)
    assert_exact("gemv", *arguments, torch.randn(n, device="cuda").bfloat16(), torch.bfloat16)


@pytest.mark.parametrize("bits", ["ternary", 3, 4, "int8"])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 1152, 37), (4095, 1152, 3064), (33, 3072, 8200)])
def test_a_whole_layer_gives_the_bits_of_its_steps(bits, m, k, n):
    bias, rotation = torch.randn(n, device="cuda"), hadamard.block_size(k)
    layer = Entry("layer", plan_layer)
    for _ in range(3):  # each call finds the last one's values in its scratch memory
        x = torch.randn(m * k + 1, device="cuda").bfloat16()[1:].view(m, k)  # has to be copied
        rest = operands(bits, m, k, n)[1], bias, x.dtype
        expected = scaled_gemm(quantize_tokens(x, "int8", rotation), *rest)
        assert torch.equal(layer.run((x, rotation, *rest)), expected)


@pytest.mark.parametrize("name", ["convrot8", "convrotint4", "convrotcomfyw4a4"])
@pytest.mark.parametrize("shape", [(3,), (2, 70)])
def test_a_repeated_call_equals_one_that_is_checked_in_full(name, shape):
    layers = [nl.quantize(dense(bias=bias, device="cuda"), name) for bias in (True, False) * 2]
    for layer in layers:
        x = tokens(*shape, 256, device="cuda")
        for given in (x, nl.ops.quantize(x, out_format=layer.input_format)):
            with trace():
                expected = layer(x)
            assert torch.equal(layer(given), expected) and torch.equal(layer(given), expected)
    with torch.autocast("cuda", torch.float16):
        assert layer(x).dtype == layer(x).dtype == torch.float16
    assert layer(x.requires_grad_()).requires_grad
    with pytest.raises(RuntimeError, match="is on cpu, but input is on cuda"):
        layer.cpu()(x.detach())
