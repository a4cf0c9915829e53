import math

import pytest
import torch

from narrowlab.numerics import packing
from narrowlab.ops import decode
from narrowlab.ops.decode.reference import TERNARY
from narrowlab.ops.gemv import packed_gemv

pytestmark = pytest.mark.gpu


def random_bytes(*shape, below=256):
    return torch.randint(0, below, shape, dtype=torch.uint8, device="cuda")


def agree(op, *arguments):
    expected, impls = op(*arguments, impl="reference"), ["auto", "triton"]
    return all(torch.equal(op(*arguments, impl=impl), expected) for impl in impls)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("k", "group"), [(48, 16), (1152, 128)])
def test_integers_unpack_bit_for_bit(bits, k, group):
    packed = packing.pack_bits(random_bytes(37, k, below=2**bits - 1), bits)
    ratios = torch.rand(37, k // group, device="cuda") * 127 / (2 ** (bits - 1) - 1)
    assert agree(decode.unpack_ints, packed, ratios if bits < 8 else None, bits)


@pytest.mark.parametrize(("k", "group"), [(48, 16), (1152, 128)])
def test_trits_unpack_bit_for_bit(k, group):
    packed = packing.pack_trits(random_bytes(37, k, below=3))
    assert agree(decode.unpack_trits, packed, torch.rand(37, k // group, device="cuda") * 127, k)


@pytest.mark.parametrize("bits", [TERNARY, *range(2, 9), "int8"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 96, 1), (16, 4224, 37), (9, 12288, 1030)])
def test_few_tokens_multiply_packed_weights_bit_for_bit(bits, m, k, n):
    a, ratios = random_bytes(m, k).view(torch.int8), None
    if bits == "int8":
        codes, bits = random_bytes(n, k).view(torch.int8), 8
    elif bits == TERNARY:
        codes = packing.pack_trits(random_bytes(n, k, below=3))
    else:
        codes = packing.pack_bits(random_bytes(n, k, below=2**bits - 1), bits)
    if bits < 8:
        ratios = torch.rand(n, k // math.gcd(k, 128), device="cuda") * 127 / 2 ** (bits - 1)
    a_scales, b_scales, bias = (torch.rand(size, device="cuda") for size in (m, n, n))
    for rest in [(None, torch.float32), (bias.bfloat16(), torch.bfloat16)]:
        arguments = a, a_scales, codes, ratios, bits, b_scales, *rest
        assert torch.equal(*(packed_gemv(*arguments, impl=one) for one in ("cuda", "reference")))


def test_nvfp4_unpacks_bit_for_bit():
    assert agree(decode.unpack_nvfp4, random_bytes(37, 584), random_bytes(37, 73, below=127))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16])
def test_rows_scale_bit_for_bit(dtype):
    operand, scales = random_bytes(37, 1168, below=127).to(dtype), torch.rand(37, device="cuda")
    assert agree(decode.scale_rows, operand, scales, torch.bfloat16)
