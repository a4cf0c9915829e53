import pytest
import torch

from narrowlab.numerics import packing
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm import decode

pytestmark = pytest.mark.gpu


def random_bytes(*shape, below=256):
    return torch.randint(0, below, shape, dtype=torch.uint8, device="cuda")


def matrix(encoding, k, codes, **parts):
    return Matrix(encoding, k, codes, torch.rand(len(codes), device="cuda"), **parts)


def assert_exact(op, *arguments, impls=("auto", "triton")):
    expected = op(*arguments, impl="reference")
    for impl in impls:
        actual = op(*arguments, impl=impl)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("k", "group"), [(48, 16), (1152, 128)])
def test_integers_unpack_bit_for_bit(bits, k, group):
    codes = packing.pack_bits(random_bytes(37, k, below=2**bits - 1), bits)
    ratios = torch.rand(37, k // group, device="cuda") * 127 / (2 ** (bits - 1) - 1)
    packed = matrix("packed", k, codes, ratios=ratios if bits < 8 else None, bits=bits)
    assert_exact(decode.unpack, packed)
    assert_exact(decode.dequantize, packed, torch.float32)


@pytest.mark.parametrize(("k", "group"), [(48, 16), (1152, 128)])
def test_trits_unpack_bit_for_bit(k, group):
    codes = packing.pack_trits(random_bytes(37, k, below=3))
    ratios = torch.rand(37, k // group, device="cuda") * 127
    assert_exact(decode.unpack, matrix("ternary", k, codes, ratios=ratios, bits=2), impls=["cuda"])


@pytest.mark.parametrize("encoding", ["int8", "e4m3", "e5m2", "nvfp4"])
def test_every_code_widens_and_scales_bit_for_bit(encoding):
    codes = random_bytes(37, 1168).view(torch.int8 if encoding == "int8" else torch.uint8)
    stored = matrix(encoding, 1168, codes)
    if encoding == "nvfp4":
        stored = stored._replace(k=2336, block_scales=random_bytes(37, 146, below=127))
    assert_exact(decode.widen, stored)
    assert_exact(decode.dequantize, stored, torch.bfloat16)
