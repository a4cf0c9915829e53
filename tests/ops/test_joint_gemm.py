import pytest
import torch

import narrowlab as nl
from narrowlab.nn import joint
from narrowlab.ops import self_check
from narrowlab.ops.dispatch import Impl, Op, trace
from narrowlab.ops.elementwise import residual, rope
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import joint as op
from narrowlab.ops.scaled_gemm import wgmma
from narrowlab.ops.scaled_gemm.endings import Residual, Rotary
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


@pytest.mark.parametrize("gate", [None, (2, 1), (2, 70), (1, 1), (1, 70)], ids=str)
def test_a_result_is_gated_and_added_as_it_would_be_afterwards(gate, device):
    layer = quantized(dense(K, 264, device=device), "convrot8")
    x, (_, given) = tokens(2, 75, 264, device=device)[:, 5:], fed(2, 70, device=device)
    for start, dtype in (8, x.dtype), (3, x.dtype), (0, torch.float32):
        gains = gate and tokens(*gate, 272, device=device, dtype=dtype)[..., start : start + 264]
        (y,) = joint.multiply([given], [(0, joint.Bare(layer))], [x], [gains])
        assert error(y, residual.reference(x, layer(given), None, gains, 0)) < 1e-4


def test_a_stream_of_another_shape_is_refused():
    layer, (x, given) = quantized(dense(), "convrot8"), fed(1, 2)
    with pytest.raises(RuntimeError, match=r"the stream must be .* \(1, 2, 48\), not"):
        joint.multiply([given], [(0, joint.Bare(layer))], [x], [None])


def turns(*shape, device):
    angles = 7 * torch.rand(*shape, device=device)
    return torch.polar(torch.ones_like(angles), angles)


@pytest.mark.parametrize(("batch", "head"), [(1, 128), (2, 64), (1, 32)])
def test_heads_are_turned_and_two_streams_joined_as_they_would_be_afterwards(batch, head, device):
    layers = [quantized(dense(K, 384, device=device), "convrot8") for _ in range(2)]
    given = [fed(batch, rows, device=device)[1] for rows in (5, 90)]
    table = turns(95, head // 2, device=device).expand(batch, -1, -1)
    gains = [one for _ in layers for one in (*tokens(2, head, device=device), None)]
    thirds = [(at, at + 128) for at in (0, 128, 256)]
    parts = [(i, joint.Bare(layers[i], (), columns)) for i in (0, 1) for columns in thirds]
    made = joint.multiply(given, parts, (), gains, table, 0.5)
    text, image = (layers[i](given[i]).unflatten(-1, (3, -1, head)).unbind(2) for i in (0, 1))
    for i in 0, 1:
        expected = rope.reference(image[i], gains[3 + i], table, 0.5, False, text[i], gains[i])
        assert error(made[i], expected.flatten(2)) < 2e-4
    assert torch.equal(made[2], torch.cat([text[2], image[2]], 1).flatten(2))


@pytest.mark.parametrize("format", ["convrot8", "convrotint4"])
def test_halves_of_a_layer_are_gated_as_they_would_be_afterwards(format, device):
    layer = quantized(dense(K, 400, device=device), format)
    adapters, (_, given) = [adapter(400, 8, device=device)], fed(600, device=device)
    halves = [(0, joint.Bare(layer, adapters, (at, at + 200))) for at in (0, 200)]
    (whole,) = joint.multiply([given], [(0, joint.Bare(layer, adapters))])
    (y,) = joint.multiply([given], halves, gated=True)
    assert error(y, nl.ops.swiglu(*whole.chunk(2, -1))) < 2e-4


WIDTHS = {"unboxed": (37, 1, 200), "rotary": (384, 128, 264), "gated": (264, 264, 8, 8)}
STACKS = [(32,), (), (8, 4), ()], [(), (72,), ()]


def ragged(kind, device):
    """Two streams, one shorter than a tile, with a different stack of adapters on each layer."""
    dtype = torch.half if kind in ("unboxed", "residual") else torch.bfloat16

    def matrix(rows):
        return quantize_tokens.reference(tokens(rows, K, device=device), "int8", 256)

    def ending(shape, n):
        if kind == "residual":
            x = tokens(*shape, n, device=device, dtype=dtype)
            return Residual(x, tokens(shape[0], 1, n, device=device, dtype=torch.float32))
        if kind == "rotary" and n % 128 == 0:
            return Rotary(turns(*shape, 64, device=device), tokens(128, device=device), 1e-5)
        return None

    layers = [
        Layer(source, matrix(n), tokens(n, device=device), stack, ending(shape, n))
        for source, shape in enumerate([(3, 7), (2, 150)])
        for n, ranks in zip(WIDTHS.get(kind, (264, 8, 520)), STACKS[source], strict=False)
        for stack in [[adapter(n, rank, 30 - rank, device, dtype) for rank in ranks]]
    ]
    return [matrix(21), matrix(300)], layers[:6], 256, dtype, kind == "gated"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "kind"),
    [
        (tile, kind)
        for tile in wgmma.TILES + wgmma.FINER_TILES
        for kind in ["plain", "unboxed", "residual"] + ["rotary", "gated"] * (tile.n % 128 == 0)
    ],
    ids=str,
)
def test_every_tile_takes_ragged_products_adapters_and_endings(tile, kind, monkeypatch):
    needs_hopper()
    monkeypatch.setattr(wgmma, "choose_tile", lambda *_: tile)
    tiled = Op("joint_gemm", op.reference, joint_gemm.outputs, Impl("wgmma", op._together))
    arguments = ragged(kind, "cuda")
    results = tiled(*arguments, impl="wgmma")
    for y, expected, layer in zip(results, op.reference(*arguments), arguments[1], strict=False):
        is_exact = not (layer.adapters or layer.ending or kind == "gated")
        assert torch.equal(y, expected) if is_exact else error(y, expected) < 2e-3


@pytest.mark.parametrize("kind", ["plain", "residual", "rotary", "gated"])
def test_layers_that_run_apart_agree_with_the_reference(kind, device):
    arguments = ragged(kind, device)
    results = joint_gemm(*arguments, impl="apart" if device.type == "cuda" else "apart_on_cpu")
    assert max(map(error, results, op.reference(*arguments))) < 2**-7
    self_check.compare(results, joint_gemm.expected(*arguments))
