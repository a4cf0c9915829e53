import pytest
import torch

from narrowlab.numerics import packing
from narrowlab.ops import decode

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


def test_nvfp4_unpacks_bit_for_bit():
    assert agree(decode.unpack_nvfp4, random_bytes(37, 584), random_bytes(37, 73, below=127))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16])
def test_rows_scale_bit_for_bit(dtype):
    operand, scales = random_bytes(37, 1168, below=127).to(dtype), torch.rand(37, device="cuda")
    assert agree(decode.scale_rows, operand, scales, torch.bfloat16)
