"""A product as a link of a chain: joined weights, the norm and the residual."""

import pytest
import torch
from torch.nn import functional

import narrowlab as nl
from narrowlab.ops import PackedWeight
from narrowlab.ops.dispatch import NotApplicable
from narrowlab.ops.projection import Around, project
from support import error, tokens

BF16, FP16 = torch.bfloat16, torch.float16
K = 1152  # which leaves the last step of the warps unfilled
KINDS = {
    "joined": {"widths": (200, 37, 136), "norm": True, "bias": True},
    "gated": {"widths": (203, 203), "norm": True, "bias": True, "activation": "swiglu"},
    "residual": {"widths": (140,), "residual": True},
}


def problem(format, m, dtype, device, widths, norm=0, bias=0, activation=None, residual=0):
    def random(*shape):
        return tokens(*shape, device=device, dtype=dtype)

    weights = [random(n, K) * 0.02 * (1 + i) for i, n in enumerate(widths)]
    if format != "dense":
        weights = [nl.ops.quantize_weight(one, format) for one in weights]
    layers = [(one, random(one.shape[0]) if bias else None) for one in weights]
    x = random(m, K) * torch.logspace(0, 3 * norm, m, device=device, dtype=dtype)[:, None]
    gains, added = random(K) if norm else None, random(m, *widths) if residual else None
    return x, layers, Around(gains, 0.5, activation, added)


def in_float64(x, layers, around):
    (gains, eps, activation, residual), x, results = around, x.double(), []
    if gains is not None:
        x = x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * gains
    for weight, bias in layers:
        if isinstance(weight, PackedWeight):
            weight = nl.ops.dequantize_weight(weight, torch.float32, impl="reference")
        results.append(x @ weight.double().T + (0 if bias is None else bias))
    if activation:
        results = [functional.silu(results[0]) * results[1]]
    return [y if residual is None else y + residual for y in results]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("format", "m", "dtype"),
    [
        *[(format, 1, BF16) for format in ("dense", "w4a16", "int4g128", "w8a16")],
        *[("dense", 3, BF16), ("w4a16", 4, BF16), ("w8a16", 2, BF16), ("int4g32", 2, FP16)],
        *[("dense", 16, FP16), ("w4a16", 7, BF16), ("int4g128", 13, BF16)],
        *[("w4a16", 17, BF16), ("int4g128", 40, FP16), ("w8a16", 300, BF16)],
    ],
)
def test_it_matches_float64(kind, format, m, dtype, device):
    arguments = problem(format, m, dtype, device, **KINDS[kind])
    impl = "reference" if device.type == "cpu" else "mma" if m <= 16 else "tiled"
    results = project.run((*arguments, impl))
    for y, expected in zip(results, in_float64(*arguments), strict=True):
        assert y.dtype == dtype and y.shape == expected.shape
        assert max(map(error, y, expected)) < torch.finfo(dtype).eps * 1.5


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "m"), [("w4a16", 1), ("int4g128", 16), ("dense", 9)])
def test_layers_wide_enough_for_tiles_to_share_their_tokens(format, m):
    for kind, widths in [
        ("joined", (4096, 1024, 1000)),
        ("gated", (4500,) * 2),
        ("residual", (4100,)),
    ]:
        arguments = problem(format, m, BF16, "cuda", **KINDS[kind] | {"widths": widths})
        assert max(map(error, project.run((*arguments, "mma")), in_float64(*arguments))) < 2**-7


@pytest.mark.gpu
def test_weights_of_two_formats_take_a_launch_each_and_cannot_be_gated():
    x, layers, around = problem("w4a16", 1, BF16, "cuda", (64,), norm=True)
    given = x, layers + problem("dense", 1, BF16, "cuda", (64,))[1]
    results = project.run((*given, around, "mma"))
    assert max(map(error, results, in_float64(*given, around))) < 2**-7
    with pytest.raises(NotApplicable, match="one format"):
        project.run((*given, around._replace(activation="swiglu"), "mma"))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :64], r"takes floats of shape \(\.\.\., 1152\)"),
        (1, lambda layers: [(layers[0][0], layers[1][1][:5])], "bias must be"),
        (1, lambda layers: layers[:1], "two layers of one width"),
        (2, lambda around: around._replace(gains=tokens(64)), "gains must be"),
        (2, lambda around: around._replace(residual=tokens(1, 203)), "residual must be"),
    ],
)
def test_sizes_are_checked_before_a_kernel_sees_them(index, change, message):
    arguments = list(problem("w8a16", 1, BF16, "cpu", **KINDS["gated"]))
    arguments[index] = change(arguments[index])
    with pytest.raises(ValueError, match=message):
        project.run((*arguments, "auto"))
