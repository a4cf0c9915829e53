import pytest
import torch

import narrowlab as nl
from narrowlab.integrations.fusion.diffusion.projecting import concatenated
from narrowlab.nn import joint
from narrowlab.ops import self_check
from narrowlab.ops.dispatch import Impl, Op, trace
from narrowlab.ops.elementwise import residual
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


@pytest.mark.parametrize("gate", [None, (2, 1), (2, 70), (1, 1), (1, 70)], ids=str)
def test_a_result_is_gated_and_added_as_it_would_be_afterwards(gate, device):
    layer = quantized(dense(K, 264, device=device), "convrot8")
    x, (_, given) = tokens(2, 75, 264, device=device)[:, 5:], fed(2, 70, device=device)
    for start, dtype in (8, x.dtype), (3, x.dtype), (0, torch.float32):
        gains = gate and tokens(*gate, 272, device=device, dtype=dtype)[..., start : start + 264]
        (y,) = joint.multiply([given], [(0, joint.Bare(layer))], [wgmma.Residual(x, gains)])
        assert error(y, residual.reference(x, layer(given), None, gains, 0)) < 1e-4


def test_a_stream_of_another_shape_is_refused():
    layer, (x, given) = quantized(dense(), "convrot8"), fed(1, 2)
    with pytest.raises(RuntimeError, match=r"the stream must be .* \(1, 2, 48\), not"):
        joint.multiply([given], [(0, joint.Bare(layer))], [wgmma.Residual(x, None)])


@pytest.mark.parametrize("batch", [1, 2])
def test_results_that_adjoin_are_concatenated_where_they_lie(batch, device):
    layers = [quantized(dense(K, 64, device=device), "convrot8") for _ in range(2)]
    given = [fed(batch, rows, device=device)[1] for rows in (5, 90)]
    with trace() as ran:
        made = joint.multiply(given, list(enumerate(map(joint.Bare, layers))), adjoin=True)
    whole = concatenated(*made)
    assert torch.equal(whole, torch.cat([layers[0](given[0]), layers[1](given[1])], 1))
    if ran.chosen["joint_gemm"].name == "wgmma":
        assert (whole.data_ptr() == made[0].data_ptr()) == (batch == 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_only_neighbours_are_concatenated_with_no_copy(batch):
    x = tokens(batch, 9, 8)
    for first, second, is_shared in [
        (x[:, 1:3], x[:, 3:], True),
        (x[:, :3], x[:, 4:], False),
        (x[:, 3:], x[:, :3], False),
        (x[:, :3], x[:, 3::2], False),
        (x[:, :3], x.clone()[:, 3:], False),
    ]:
        whole = concatenated(first, second)
        assert torch.equal(whole, torch.cat([first, second], 1))
        assert (whole.data_ptr() == first.data_ptr()) == is_shared


def ragged(device, dtype=torch.bfloat16, widths=(264, 8, 520), gates=None):
    """Two streams, one shorter than a tile, with a different stack of adapters on each layer."""

    def onto(source, n):
        x = tokens(*[(3, 7), (2, 150)][source], n, device=device, dtype=dtype)
        return wgmma.Residual(x, tokens(len(x), 1, n, device=device, dtype=gates))

    def matrix(rows):
        return quantize_tokens.reference(tokens(rows, K, device=device), "int8", 256)

    layers = [
        Layer(source, matrix(n), tokens(n, device=device), stack, gates and onto(source, n))
        for source, stacks in enumerate([[(32,), (), (8, 4)], [(), (72,), ()]])
        for n, ranks in zip(widths, stacks, strict=True)
        for stack in [[adapter(n, rank, 30 - rank, device, dtype) for rank in ranks]]
    ]
    return [matrix(21), matrix(300)], layers, 256, dtype


@pytest.mark.gpu
@pytest.mark.parametrize("tile", wgmma.TILES + wgmma.FINER_TILES, ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        (torch.bfloat16, (264, 8, 520)),
        (torch.half, (37, 1, 200)),
        (torch.half, (264, 8, 520), torch.float32),
    ],
    ids=["boxed", "unboxed", "added"],
)
def test_every_tile_takes_ragged_products_and_adapters(tile, kind, monkeypatch):
    needs_hopper()
    monkeypatch.setattr(wgmma, "choose_tile", lambda *_: tile)
    tiled = Op("joint_gemm", op.reference, joint_gemm.outputs, Impl("wgmma", op._together))
    arguments = ragged("cuda", *kind)
    results = tiled(*arguments, impl="wgmma")
    for y, expected, layer in zip(results, op.reference(*arguments), arguments[1], strict=True):
        assert error(y, expected) <= (2e-3 if layer.adapters else 1e-4 if layer.onto else 0)


@pytest.mark.parametrize("gates", [None, torch.bfloat16])
def test_layers_that_run_apart_agree_with_the_reference(gates, device):
    arguments = ragged(device, gates=gates)
    results = joint_gemm(*arguments, impl="apart" if device.type == "cuda" else "apart_on_cpu")
    assert max(map(error, results, op.reference(*arguments))) < 2**-7
    self_check.compare(results, joint_gemm.expected(*arguments))
