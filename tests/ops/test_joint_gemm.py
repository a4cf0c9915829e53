import pytest
import torch

import narrowlab as nl
from narrowlab.nn import joint
from narrowlab.ops.dispatch import Impl, Op, trace
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import joint as op
from narrowlab.ops.scaled_gemm import wgmma
from narrowlab.ops.scaled_gemm.joint import Adapter, Layer, joint_gemm
from support import dense, error, needs_hopper, quantized, tokens

K = 256


def adapter(n, rank, strength=0.5, device="cpu", dtype=torch.bfloat16):
    down, up = (tokens(*shape, device=device, dtype=dtype) for shape in [(rank, K), (n, rank)])
    return Adapter(down / K**0.5, up * 0.3 / rank**0.5, strength)


def fed(*shape, device="cpu"):
    x = tokens(*shape, K, device=device)
    return x, nl.ops.quantize(x, out_format="convrot8")


@pytest.mark.parametrize("format", ["convrot8", "convrotint4"])
@pytest.mark.parametrize("rows", [3, 600])
def test_layers_give_together_what_they_give_alone(format, rows, device):
    layers = [quantized(dense(K, n, device=device), format) for n in (48, 264, 37)]
    given = [fed(2, rows, device=device)[1], fed(1, device=device)[1], fed(0, device=device)[1]]
    sources = [2, 0, 1], [0, 0, 0]
    for order in sources:
        results = joint.multiply(given, list(zip(order, map(joint.Bare, layers), strict=True)))
        for y, source, layer in zip(results, order, layers, strict=True):
            assert torch.equal(y, layer(given[source]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("ranks", [(32,), (1, 4), (40, 128, 7)])
def test_adapters_add_their_product_within_the_error_of_int8(ranks, dtype, device):
    layer, (x, given) = quantized(dense(K, 264, device=device), "convrot8"), fed(70, device=device)
    adapters = [adapter(264, rank, (-1.5) ** i, device, dtype) for i, rank in enumerate(ranks)]
    with trace() as ran:
        (y,) = joint.multiply([given], [(0, joint.Bare(layer, adapters))])
    added = sum(s * x.double() @ down.double().T @ up.double().T for down, up, s in adapters)
    assert error(y.double() - layer(given), added) < 0.02 and "reference" not in str(ran)


def test_an_adapter_of_another_shape_is_refused():
    layer, (_, given) = quantized(dense(), "convrot8"), fed(2)
    with pytest.raises(RuntimeError, match=r"second matrix must be .* \(48, 4\), not .* \(40, 4\)"):
        joint.multiply([given], [(0, joint.Bare(layer, [adapter(40, 4)]))])


def ragged(device, dtype=torch.bfloat16, widths=(264, 8, 520)):
    """Two streams, one shorter than a tile, with a different stack of adapters on each layer."""

    def matrix(rows):
        return quantize_tokens.reference(tokens(rows, K, device=device), "int8", 256)

    layers = [
        Layer(source, matrix(n), tokens(n, device=device), stack)
        for source, stacks in enumerate([[(32,), (), (8, 4)], [(), (72,), ()]])
        for n, ranks in zip(widths, stacks, strict=True)
        for stack in [[adapter(n, rank, 30 - rank, device, dtype) for rank in ranks]]
    ]
    return [matrix(21), matrix(300)], layers, 256, dtype


@pytest.mark.gpu
@pytest.mark.parametrize("tile", wgmma.TILES, ids=str)
@pytest.mark.parametrize(("dtype", "widths"), [("bfloat16", (264, 8, 520)), ("half", (37, 1, 200))])
def test_every_tile_takes_ragged_products_and_adapters(tile, dtype, widths, monkeypatch):
    needs_hopper()
    monkeypatch.setattr(wgmma, "choose_tile", lambda *_: tile)
    tiled = Op("joint_gemm", op.reference, joint_gemm.outputs, Impl("wgmma", op._together))
    arguments = ragged("cuda", getattr(torch, dtype), widths)
    results = tiled(*arguments, impl="wgmma")
    for y, expected, layer in zip(results, op.reference(*arguments), arguments[1], strict=True):
        assert error(y, expected) < 2e-3 if layer.adapters else torch.equal(y, expected)


def test_layers_that_run_apart_agree_with_the_reference(device):
    arguments = ragged(device)
    results = joint_gemm(*arguments, impl="apart" if device.type == "cuda" else "apart_on_cpu")
    assert max(map(error, results, op.reference(*arguments))) < 2**-7
