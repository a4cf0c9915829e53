import pytest
import torch

from narrowlab.numerics import hadamard, integers, minifloat, nvfp4, packing
from narrowlab.numerics.swizzle import swizzle, unswizzle

CPU = torch.device("cpu")


@pytest.mark.parametrize(("k", "size"), [(3072, 256), (1152, 64), (96, 16), (100, 4), (257, 1)])
def test_block_is_the_largest_power_of_four(k, size):
    assert hadamard.block_size(k) == size


def test_rotation_signs_count_digit_pairs_that_sum_to_three():
    def entry(i, j):
        return (-1) ** sum((i >> shift & 3) + (j >> shift & 3) == 3 for shift in (0, 2, 4)) / 8

    h = hadamard.matrix(64, torch.float32, CPU)
    assert h.tolist() == [[entry(i, j) for j in range(64)] for i in range(64)]
    assert torch.equal(h @ h, torch.eye(64))


def test_rotation_and_swizzle_match_upstream(golden):
    vectors = golden("rotation")
    torch.testing.assert_close(hadamard.rotate(vectors["x"], 256), vectors["x_rot256"])
    torch.testing.assert_close(hadamard.rotate(vectors["x192"], 64), vectors["x192_rot64"])
    assert torch.equal(swizzle(vectors["scales_plain"]).flatten(), vectors["scales_swizzled"])


def test_swizzle_places_each_scale_and_zeroes_the_padding():
    scales = torch.randint(1, 256, (130, 6), dtype=torch.uint8)
    flat = swizzle(scales).flatten()
    for r, c in [(0, 0), (33, 5), (129, 4), (127, 3)]:
        at = 512 * (2 * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        assert flat[at] == scales[r, c]
    assert flat.count_nonzero() == scales.numel()
    assert torch.equal(unswizzle(flat, 130, 6), scales)


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_survive_byte_boundaries(bits):
    values = torch.randint(0, 2**bits, (3, 21), dtype=torch.uint8)
    packed = packing.pack_bits(values, bits)
    stream = sum(value << index * bits for index, value in enumerate(values[1].tolist()))
    assert bytes(packed[1].tolist()) == stream.to_bytes((21 * bits + 7) // 8, "little")
    assert torch.equal(packing.unpack_bits(packed, bits, 21), values)


def test_five_trits_fill_a_byte():
    digits = torch.tensor([[2, 0, 1, 2, 2, 1, 2]], dtype=torch.uint8)
    packed = packing.pack_trits(digits)
    assert packed.tolist() == [[2 + 9 + 54 + 162, 1 + 6]]
    assert torch.equal(packing.unpack_trits(packed, 7), digits)


def test_e4m3_agrees_with_torch_on_every_bf16_value(device):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    values = values[~values.isnan()]
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(minifloat.encode_e4m3(values.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    ("decode", "dtype"),
    [(minifloat.decode_e4m3, torch.float8_e4m3fn), (minifloat.decode_e5m2, torch.float8_e5m2)],
)
def test_every_fp8_code_decodes_as_in_torch(decode, dtype, device):
    codes = torch.arange(256, dtype=torch.uint8)
    actual, expected = decode(codes.to(device)).cpu(), codes.view(dtype).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_e2m1_midpoints_go_toward_zero():
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert minifloat.encode_e2m1(midpoints).tolist() == list(range(7))
    assert minifloat.encode_e2m1(-midpoints).tolist() == list(range(8, 15))
    assert minifloat.encode_e2m1(midpoints.nextafter(midpoints + 1)).tolist() == list(range(1, 8))
    assert minifloat.encode_e2m1(torch.tensor([1e9])).tolist() == [7]
    assert minifloat.decode_e2m1(torch.arange(8, 16)).tolist() == [
        0,
        -0.5,
        -1,
        -1.5,
        -2,
        -3,
        -4,
        -6,
    ]


def test_searching_scales_lowers_the_error():
    x = torch.randn(64, 128)

    def squared(codes, scales):
        return (codes * scales[:, None] - x).square().sum()

    assert squared(*integers.quantize_searched(x, 3)) < 0.8 * squared(*integers.quantize_rows(x, 3))
    plain, searched = (nvfp4.decode(*nvfp4.encode(x, search=flag)) - x for flag in (False, True))
    assert searched.norm() < 0.95 * plain.norm()
