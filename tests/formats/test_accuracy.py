"""Our formats against the codes and errors of the upstream implementations."""

from functools import cache

import pytest
import torch

from narrowlab.bench.layers import frozen_linear, gaussian_case
from narrowlab.formats.registry import BY_NAME
from narrowlab.nn.storage import resident_bytes
from support import NAMES, OTHER_WIDTHS, error, quantized, with_slow


def lloyd_max(distortion):
    """The three errors, from the best scalar quantizer's on a Gaussian and from rounding to bf16.

    The norms lie near 1.11, where bf16 steps by 2⁻⁷. An output has four more roundings: of its
    input, of its weight, of itself, and of the result that it is compared with.
    """
    of_weight = distortion + (2**-7 / 1.11) ** 2 / 12
    return [(of_weight + roundings * 0.00167**2) ** 0.5 for roundings in (0, 4, 4)]


# Bits a weight, weight error, output error, and output error with outliers, at 256×3072→3072.
UPSTREAM = {
    "convrot8": (8.01, 0.00865, 0.01238, 0.01196),
    "convrotint8": (8.01, 0.00865, 0.01238, 0.01196),
    "convrotint7": (7.26, 0.01548, 0.01788, 0.01760),
    "convrotint6": (6.26, 0.02744, 0.02885, 0.02862),
    "convrotint5": (5.26, 0.05307, 0.05397, 0.05401),
    "convrotint4": (4.26, 0.10600, 0.10650, 0.10641),
    "convrotint3": (3.26, 0.21082, 0.21165, 0.21006),
    "convrotint2": (2.26, 0.43269, 0.43359, 0.43354),
    "convrotbitnet": (1.86, 0.43269, 0.43359, 0.43354),
    "convrot4": (4.50, 0.08601, 0.12813, 0.13451),
    "convrotcomfyw4a4": (4.01, 0.11338, 0.19113, 0.18149),
    "w8a8fp8": (8.01, 0.02648, 0.03749, 0.03726),  # torchao's dynamic FP8
    "w8a16": (8.01, 0.00866, 0.00913, 0.00913),  # as convrot8 with unquantized activations
    "w4a16": (4.50, 0.08120, 0.08623, 0.08596),  # its scale search is wider than upstream's
    # Rounding to nearest with scales of amax/7.5, as compressed-tensors does.
    "int4g128": (4.125, 0.11050, 0.11050, 0.11050),
    "int4g64": (4.25, 0.10266, 0.10266, 0.10266),
    "int4g32": (4.50, 0.09471, 0.09471, 0.09471),
    "w4a4": (4.50, 0.08602, 0.13424, 0.12534),  # searched weights; torchao's dynamic NVFP4
    "codebook4a4": (4.01, 0.09755, 0.13783, 0.13637),  # OrbitQuant, with exact centroids
    "codebook3a4": (3.01, 0.18585, 0.20923, 0.20853),
    "codebook2a4": (2.01, 0.34258, 0.35527, 0.35525),
    "codebook6": (6.01, 0.02546, 0.02568, 0.02568),  # its outputs with unquantized activations
    "codebook4": (4.01, 0.09755, 0.09768, 0.09768),
    "codebook3": (3.01, 0.18585, 0.18587, 0.18587),
    "codebook2": (2.01, 0.34258, 0.34329, 0.34329),
    # Upstream has no figures for these widths, so they are held to theory.
    "codebook8": (8.01, *lloyd_max(4.12e-5)),
    "codebook7": (7.01, *lloyd_max(1.635e-4)),
    "codebook5": (5.01, *lloyd_max(2.505e-3)),
    "codebook1": (1.01, *lloyd_max(0.3634)),
}


@cache
def case(outliers):
    return [part.bfloat16() for part in gaussian_case(256, 3072, 3072, 0, outliers)]


@cache
def exact(outliers, device):
    weight, x = case(0)[0].to(device), case(outliers)[1].to(device)
    return (x.float() @ weight.float().T).bfloat16()


@pytest.mark.parametrize("name", with_slow(NAMES, OTHER_WIDTHS.fullmatch))
def test_size_and_errors_are_no_worse_than_upstream(name, device):
    bits, weight_error, *output_errors = UPSTREAM[name]
    dense = frozen_linear(case(0)[0].to(device))
    layer = quantized(dense, name)
    assert 8 * resident_bytes(layer) / 3072**2 == pytest.approx(bits, rel=0.02)
    decoded = layer.format.dequantize(layer.tensors, (3072, 3072))
    assert error(decoded, dense.weight) <= 1.01 * weight_error
    for outliers, expected in zip((0, 30), output_errors, strict=True):
        x = case(outliers)[1].to(device)
        assert error(layer(x), exact(outliers, device)) <= 1.01 * expected


GOLDEN_KEYS = {
    "convrot8": {"codes": "codes", "scales": "scales"},
    "convrot4": {"codes": "packed", "block_scales": "block_scales", "scale": "tensor_scale"},
    "convrotcomfyw4a4": {"codes": "packed"},
    **{
        f"convrot{kind}": {"codes": "packed", "scales": "row_scales", "ratios": "ratios"}
        for kind in ("int3", "int4", "int6", "bitnet")
    },
}


@pytest.mark.parametrize("name", GOLDEN_KEYS)
def test_codes_and_outputs_match_upstream(name, golden):
    vectors = golden("convrot")
    layer = quantized(frozen_linear(vectors["weight"], vectors["bias"]), name)
    for ours, theirs in GOLDEN_KEYS[name].items():
        actual, expected = layer.tensors[ours], vectors[f"{name}.{theirs}"]
        torch.testing.assert_close(actual, expected, rtol=1e-6 * actual.is_floating_point(), atol=0)
    if f"{name}.int8" in vectors:
        operand = BY_NAME[name].codec.matrix(layer.tensors, 256).values()
        assert torch.equal(operand, vectors[f"{name}.int8"])
    if f"{name}.y" in vectors:
        torch.testing.assert_close(layer(vectors["x"]), vectors[f"{name}.y"], rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    "name", ["codebook2", "codebook3", "codebook4", "codebook6", "codebook4a4"]
)
def test_codebook_layers_match_upstream(name, golden):
    vectors, stem = golden("codebook"), f"w{BY_NAME[name].bits}"
    layer = quantized(frozen_linear(vectors["weight"], vectors["bias"]), name)
    state = layer.state_dict()
    assert torch.equal(state["packed_weight_indices"], vectors[f"{stem}.packed"])
    assert all(
        torch.equal(state[key], vectors[key]) for key in ("row_norms", "permutation", "signs")
    )
    if name.endswith("a4"):  # upstream's output has exact centroids, and ours int8 ones
        assert error(layer(vectors["x"]), vectors[f"{stem}.y_a4"]) < 0.01


def test_gradient_matches_upstream(golden):
    vectors = golden("convrot")
    x = vectors["x"].requires_grad_()
    quantized(frozen_linear(vectors["weight"]), "convrot8")(x).backward(vectors["grad_y"])
    # Upstream rounds its scales to bf16 before decoding, so the last bit differs.
    assert error(x.grad, vectors["convrot8.grad_x"]) < 2**-7
