import math

import numpy as np
import pytest
import torch

from narrowlab.numerics import lloyd_max, sylvester
from narrowlab.ops import codebook
from support import error, tokens

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("k", [16, 48, 384, 8192])
def test_the_rotation_is_sylvesters_and_can_be_undone(k):
    basis, block = sylvester.draw(k, "cpu"), sylvester.block_size(k)
    x, columns = torch.randn(3, k), torch.randint(block, (20,)).tolist()
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in columns] for i in range(block)])
    shuffled = (x[:, basis[0]] * basis[1]).view(3, -1, block).double()
    expected = shuffled @ matrix.double() / math.sqrt(block)
    z = sylvester.rotate(x, *basis)
    assert error(z.view(3, -1, block)[..., columns], expected) < 1e-6
    assert error(sylvester.unrotate(z, *basis), x) < 1e-6


@pytest.mark.parametrize(("m", "k"), [(0, 16), (3, 48), (70, 3072)])
def test_the_fast_inverse_is_the_plain_one(device, m, k):
    z, basis = tokens(m, k, device=device), sylvester.draw(k, device)
    expected = sylvester.unrotate(z, *basis)
    torch.testing.assert_close(codebook.unrotate(z, *basis), expected, rtol=2**-7, atol=1e-5)


def test_the_rotation_and_the_activations_match_upstream(golden):
    vectors = golden("codebook")
    x, basis = vectors["x"], sylvester.draw(256, "cpu")
    assert all(map(torch.equal, basis, (vectors["permutation"], vectors["signs"])))
    torch.testing.assert_close(codebook.rotate(x.float(), *basis), vectors["x_rot"])
    (codes, scales), book = codebook.quantize(x, *basis)[2:4], lloyd_max.codebook(4, 256)
    exact = torch.tensor(book.centroids)[torch.bucketize(codes, torch.tensor(book.levels))]
    assert torch.equal((exact * (scales / book.step)[:, None]).bfloat16(), vectors["x_a4"])


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_codebooks_match_upstream(bits, golden):
    for k, key in ((256, "centroids"), (3072, "centroids_k3072")):
        actual = torch.tensor(lloyd_max.codebook(bits, k).centroids)
        torch.testing.assert_close(actual, golden("codebook")[f"w{bits}.{key}"], rtol=1e-6, atol=0)


def test_the_int8_levels_are_upstreams():
    assert lloyd_max.codebook(4, 3072).levels[8:] == (5, 15, 25, 36, 48, 62, 79, 104)


@pytest.mark.parametrize("k", [16, 48, 3072, 2**17])
@pytest.mark.parametrize("bits", [1, 5, 8])
def test_each_centroid_is_the_mean_of_its_cell(bits, k):
    book, reach = lloyd_max.codebook(bits, k), min(1, 10 / math.sqrt(k))
    edges = np.array([-reach, *book.boundaries, reach])
    u = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(2000) + 0.5) / 2000
    density = (1 - u**2) ** ((k - 3) / 2)
    np.testing.assert_allclose((u * density).sum(1) / density.sum(1), book.centroids, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 2500])
@pytest.mark.parametrize(
    ("k", "dtype"),
    [
        (16, BF16),
        (48, FP32),
        (256, FP16),
        (3072, BF16),
        (3840, BF16),
        (10944, FP16),
        (12288, BF16),
        (16384, FP32),
        (28672, FP16),
        (32768, BF16),
        (32768, FP32),
    ],
)
def test_the_kernel_agrees_with_the_reference(m, k, dtype):
    x = tokens(m, k, device="cuda", dtype=dtype) * torch.rand(m, 1, device="cuda", dtype=dtype)
    x[1], arguments = 0, (x, *sylvester.draw(k, x.device))
    rotated, expected = (codebook.rotate(*arguments, impl=impl) for impl in ("cuda", "reference"))
    assert error(rotated, expected) < max(torch.finfo(dtype).eps / 8, 1e-6)
    (codes, scales), (expected_codes, expected_scales) = (
        codebook.quantize(*arguments, impl=impl)[2:4] for impl in ("cuda", "reference")
    )
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    # Only a value that all but lies on a boundary may take the other side.
    assert (codes != expected_codes).sum() <= 2 + m * k / 50_000
    assert (codes.int() - expected_codes).abs().max() <= 26
