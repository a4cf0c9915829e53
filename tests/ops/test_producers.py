import pytest
import torch
from torch.nn import functional

import narrowlab as nl
from narrowlab.numerics.swizzle import swizzle, unswizzle
from narrowlab.ops.dispatch import trace
from narrowlab.ops.quantize.public import activate
from support import dense, error, tokens

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")

ERRORS = {None: 0.003, "fp8": 0.03, "nvfp4": 0.1, "rotated_int8": 0.01, "rotated_int4": 0.17}
ERRORS |= {"int8": 0.012, "rotated_nvfp4": 0.1}
MODULATIONS = ["none", "broadcast", "batch", "token", "table", "fp8", "scale"]


def modulation(kind, x):
    """A scale and a shift for x (B, S, D), and their float64 values."""
    (b, s, d), device = x.shape, x.device
    if kind == "none":
        return (None, None), (0, 0)
    if kind == "table":
        temb, table = 0.08 * tokens(b, s, 6, d, device=device), 0.08 * torch.randn(6, d).to(device)
        exact = [temb[:, :, index].double() + table[index] for index in (4, 3)]
        return [nl.ops.FromTable(temb, table, index) for index in (4, 3)], exact
    if kind == "fp8":
        factor = torch.tensor(0.0075, device=device)
        codes = (10 * torch.randn(2, d)).to(torch.float8_e4m3fn).to(device)
        return [nl.ops.FromFp8(one.clone(), factor) for one in codes], codes.double() * factor
    shape = {"batch": (b, 1), "token": (b, s)}.get(kind, ())
    scale, shift = (0.08 * tokens(*shape, 2 * d, device=device, dtype=x.dtype)).chunk(2, -1)
    if kind == "scale":
        return (scale, None), (scale.double(), 0)
    return (scale, shift), (scale.double(), shift.double())


def normed(x, norm="layer"):
    function = functional.layer_norm if norm == "layer" else functional.rms_norm
    return function(x.double(), x.shape[-1:], eps=1e-5)


def values(made):
    return made if isinstance(made, torch.Tensor) else made.dequantize()


def parts(made):
    return [made] if isinstance(made, torch.Tensor) else [p for p in made[:3] if p is not None]


def same(a, b):
    return all(map(torch.equal, parts(a), parts(b)))


def test_upstream_vectors_match(golden, device):
    v = {name: tensor.to(device) for name, tensor in golden("adaln").items()}
    inputs, fp8 = (
        (v["x"], v["scale"], v["shift"]),
        {"out_format": "fp8", "act_scale": v["act_scale"]},
    )
    assert torch.equal(nl.ops.adaln(*inputs), v["modulated"])
    assert torch.equal(nl.ops.adaln(*inputs, **fp8).codes, v["fp8"])
    assert torch.equal(nl.ops.adaln(v["x"], **fp8).codes, v["ln_fp8"])
    made = nl.ops.adaln(*inputs, out_format="nvfp4")
    assert torch.equal(made.codes, v["nvfp4_packed"])
    assert torch.equal(made.block_scales.flatten(), v["nvfp4_scales_swizzled"])


@pytest.mark.parametrize("kind", MODULATIONS)
@pytest.mark.parametrize(("norm", "out_format"), [("layer", None), ("rms", "rotated_int8")])
def test_every_modulation_matches_float64(device, kind, norm, out_format):
    x, weight = tokens(2, 5, 1536, device=device), 1 + 0.1 * tokens(1536, device=device)
    given, (scale, shift) = modulation(kind, x)
    made = nl.ops.adaln(x, *given, norm=norm, weight=weight, out_format=out_format)
    assert error(values(made), normed(x, norm) * weight * (1 + scale) + shift) < ERRORS[out_format]


@pytest.mark.parametrize("out_format", ERRORS)
def test_every_producer_makes_every_format(device, out_format):
    gate, up = tokens(33, 2 * 768, device=device).chunk(2, -1)
    inv_s = 1 + 0.2 * torch.rand(768).to(device, torch.bfloat16)
    for function, inputs, exact in [
        (nl.ops.adaln, [gate], normed(gate)),
        (nl.ops.quantize, [gate], gate.double()),
        (nl.ops.gelu, [gate], functional.gelu(gate.double(), approximate="tanh")),
        (nl.ops.swiglu, [gate, up], functional.silu(gate.double()) * up),
    ]:
        made = function(*inputs, out_format=out_format, inv_s=inv_s)
        room = 1.1 if function in (nl.ops.adaln, nl.ops.quantize) else 2  # for heavier tails
        assert made.shape == gate.shape
        assert error(values(made), exact * inv_s) < room * ERRORS[out_format]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("d", [1, 17, 100, 1536, 10944])
def test_norms_survive_odd_widths_and_a_large_mean(device, d, dtype):
    x = (100 + 4 * torch.randn(3, d)).to(device, dtype)
    scale = 0.08 * tokens(3, d, device=device, dtype=dtype)
    for out_format, tolerance in [(None, 2**-7), ("fp8", 2**-3)]:
        actual = values(nl.ops.adaln(x, scale, out_format=out_format)).double()
        torch.testing.assert_close(
            actual, normed(x) * (1 + scale.double()), rtol=tolerance, atol=1e-4
        )


def test_nvfp4_uses_every_magnitude_and_breaks_ties_toward_zero(device):
    x = tokens(64, 1024, device=device)
    made = nl.ops.adaln(x, out_format="nvfp4")
    assert (made.codes & 7).unique().tolist() == list(range(8))
    assert error(made.dequantize(), normed(x)) < 0.10
    midpoints = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    lower = torch.tensor([6, 0, 0.5, 1, 1.5, 2, 3, 4])
    scales = torch.tensor([[1], [1.125], [1.375], [1.75], [2**-9], [448]])
    ties = (torch.cat([midpoints, -midpoints]) * scales).to(device, torch.bfloat16)
    actual = nl.ops.quantize(ties, out_format="nvfp4").dequantize()
    assert torch.equal(actual.cpu(), torch.cat([lower, -lower]) * scales)


@pytest.mark.parametrize("out_format", ["fp8", "nvfp4"])
def test_row_scales_are_given_or_found(device, out_format):
    x = tokens(3, 256, device=device) * torch.tensor([[0], [1e-12], [1e12]]).to(device).bfloat16()
    found = nl.ops.quantize(x, out_format=out_format, act_scale="token").dequantize()
    assert not found[0].any() and max(map(error, found[1:], x[1:])) < 1.2 * ERRORS[out_format]
    for act_scale in (2.0**38, torch.tensor([2.0**38], device=device)):
        made = nl.ops.quantize(x, out_format=out_format, act_scale=act_scale)
        assert made.scales.tolist() == [2.0**38] * 3
        assert error(made.dequantize(), x) < 1.2 * ERRORS[out_format]
    saturated = nl.ops.quantize(x, out_format=out_format, act_scale=act_scale.fill_(1e-40))
    assert saturated.dequantize().isfinite().all()


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan"), float("inf")])
def test_a_bad_scale_is_refused_as_a_number_and_as_a_tensor(device, value):
    x, held = tokens(3, 256, device=device), torch.ones(1, device=device)
    nl.ops.quantize(x, out_format="fp8", act_scale=held)
    for act_scale in (value, held.fill_(value)):
        with pytest.raises(ValueError, match=r"act_scale must be .*positive"):
            nl.ops.quantize(x, out_format="fp8", act_scale=act_scale)


@pytest.mark.parametrize("out_format", [None, "fp8", "nvfp4", "rotated_int8"])
def test_a_nan_stays_visible_and_in_its_row(device, out_format):
    x = tokens(3, 256, device=device)
    x[1, 7] = torch.nan
    made = nl.ops.quantize(x, out_format=out_format)
    assert values(made).isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("out_format", [None, "fp8", "nvfp4", "rotated_int8"])
@pytest.mark.parametrize("shape", [(0, 80), (80,), (2, 3, 80), (129, 80)])
def test_old_contents_of_out_are_all_overwritten(device, out_format, shape):
    x = tokens(*shape, device=device)
    expected, out = (nl.ops.adaln(x, out_format=out_format) for _ in range(2))
    for _ in range(2):  # the second call reuses the plan
        for part in parts(out):
            part.view(-1).view(torch.uint8).fill_(0x7F)
        assert nl.ops.adaln(x, out_format=out_format, out=out) is out and same(out, expected)
    if out_format == "nvfp4":
        blocks = out.block_scales
        assert out.tokens().block_scales.shape == (x.numel() // 80, 5)
        assert torch.equal(swizzle(unswizzle(blocks, x.numel() // 80, 5)), blocks)


def test_any_layout_gives_the_result_of_its_contiguous_copy(device):
    wide = tokens(8 * 520 + 1, device=device)
    for x in (
        wide[:2048].view(8, 256),
        wide[1:2049].view(8, 256),
        wide[:2048].view(256, 8).T,
        wide[:-1].view(8, 520)[:, :256],
        wide[: 8 * 257].view(8, 257)[:, :256],
        wide[:256].expand(8, 256),
        wide[:2048].view(2, 4, 256).transpose(0, 1),
    ):
        copy = x.clone(memory_format=torch.contiguous_format)
        for _ in range(2):
            made, expected = (
                nl.ops.adaln(one, one, out_format="rotated_int8") for one in (x, copy)
            )
            assert same(made, expected)
    out = wide.new_empty(2049)[1:].view(8, 256)
    assert torch.equal(nl.ops.gelu(copy.view(8, 256), out=out), nl.ops.gelu(copy).view(8, 256))


def test_modulation_lines_up_from_the_left(device):
    x, scale = tokens(3, 3, 64, device=device), tokens(3, 64, device=device)
    for given, meant in [(scale, scale[:, None]), (scale[None], scale[None])]:
        assert error(nl.ops.adaln(x, given), normed(x) * (1 + meant.double())) < 0.003


def test_a_repeated_call_reads_its_own_arguments(device):
    for index in (0, 5, 0, 5):
        x, temb, table = (tokens(*shape, device=device) for shape in [(4, 64), (4, 6, 64), (6, 64)])
        exact = normed(x) * (1 + temb[:, index].double() + table[index])
        assert error(nl.ops.adaln(x, nl.ops.FromTable(temb, table, index)), exact) < 0.003
    nl.ops.adaln(x, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="must not overlap"):
        nl.ops.adaln(x, out=x)
    with pytest.raises(RuntimeError, match="no gradient"):
        nl.ops.adaln(x.requires_grad_(), nl.ops.FromTable(temb, table, index))


X, TEMB, TABLE = torch.ones(4, 40).bfloat16(), torch.ones(4, 6, 40), torch.ones(6, 40)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"scale": nl.ops.FromTable(TEMB, TABLE, 6)}, IndexError, "from 0 to 5, not 6"),
        ({"shift": nl.ops.FromTable(TEMB, TABLE, -1)}, IndexError, "shift's index"),
        ({"scale": nl.ops.FromTable(TEMB, TABLE[:5], 0)}, ValueError, "chunks"),
        ({"scale": nl.ops.FromFp8(TABLE[0], torch.ones(1))}, ValueError, "float8_e4m3fn"),
        ({"scale": TABLE}, ValueError, r"\(6, 40\) does not fit x of shape \(4, 40\)"),
        ({"shift": [1.0]}, TypeError, "shift must be a tensor"),
        ({"weight": TABLE.to("meta")[0]}, ValueError, "weight is on meta"),
        ({"inv_s": TABLE}, ValueError, r"inv_s must be .* of shape \(40,\)"),
        ({"norm": "batch"}, ValueError, "layer"),
        ({"eps": -1}, ValueError, "eps"),
        ({"out_format": "fp9"}, ValueError, "did you mean 'fp8'"),
        ({"out_format": "nvfp4"}, ValueError, "divisible by 16, got 40"),
        ({"out_format": "fp8", "act_scale": 0}, ValueError, "positive number"),
        ({"out_format": "fp8", "act_scale": TABLE}, ValueError, "one element"),
        ({"act_scale": 0.5}, ValueError, "for fp8 and nvfp4"),
        ({"out": X.float()}, ValueError, "out must be torch.bfloat16"),
        ({"out_format": "fp8", "out": X}, ValueError, "Activations in fp8"),
        (
            {"out_format": "fp8", "out": nl.ops.gelu(X[:2], out_format="fp8")},
            ValueError,
            "out.codes",
        ),
        ({"scale": torch.ones(40, requires_grad=True)}, RuntimeError, "no gradient"),
        ({"impl": "cuda"}, ValueError, "needs an NVIDIA GPU"),
    ],
)
def test_mistakes_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        nl.ops.adaln(X, **arguments)


@pytest.mark.parametrize(
    "name", ["convrot8", "convrotint4", "convrotcomfyw4a4", "convrot4", "w8a8fp8"]
)
@pytest.mark.parametrize("shape", [(0,), (5,), (2, 20)])
def test_a_layer_takes_what_a_producer_made(device, name, shape):
    layer, x = nl.quantize(dense(device=device), name), tokens(*shape, 256, device=device)
    made = nl.ops.adaln(x, out_format=layer.input_format, act_scale="token")
    with trace() as ran:
        y = layer(made)
    assert "quantize" not in ran.chosen
    torch.testing.assert_close(y, layer(nl.ops.adaln(x)), rtol=0, atol=0.02)


def test_a_mismatch_between_producer_and_layer_raises():
    made = nl.ops.adaln(tokens(4, 256), out_format="convrot8")
    for layer, given, message in [
        (nl.quantize(dense(), "w8a8fp8"), made, "takes fp8 .* made rotated_int8"),
        (nl.quantize(dense(512), "convrot8"), made, "width 512, .* width 256"),
        (nl.quantize(dense(), "w4a16"), made, "takes only floats"),
        (nl.quantize(dense(), "convrot8+rotation=64"), made, "takes only floats"),
        (nl.quantize(dense(), "convrot8"), made._replace(scales=made.scales[:2]), "scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(given)


@pytest.mark.parametrize("name", ["convrot8", "w4a4"])
def test_producers_and_layers_compile_whole(device, name):
    layer, out = nl.quantize(dense(device=device), name), tokens(6, 1, 256, device=device)

    def block(x, temb, table):
        scale, *_ = nl.ops.split_modulation(temb[:1], table, out=out)
        shift = nl.ops.FromTable(temb, table, 1)
        return layer(nl.ops.adaln(x, scale, shift, out_format=layer.input_format))

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 40):
        inputs = [tokens(*shape, device=device) for shape in [(m, 256), (m, 6, 256), (6, 256)]]
        assert torch.equal(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize("shape", [(2, 5, 6, 1536), (3, 6, 17), (0, 6, 8), (2, 5000)])
def test_modulation_splits_exactly(device, shape):
    parameters, table = torch.randn(shape, device=device), torch.randn(shape[-2:], device=device)
    chunks = nl.ops.split_modulation(parameters, table)
    assert len(chunks) == shape[-2] and chunks[0].is_contiguous()
    assert torch.equal(chunks, torch.stack((parameters + table).bfloat16().unbind(-2)))
    with pytest.raises(ValueError, match="chunks"):
        nl.ops.split_modulation(parameters, table[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODULATIONS)
@pytest.mark.parametrize("rows", [64, 4096])
def test_fp8_codes_differ_from_the_reference_in_few_places(kind, rows):
    x = 0.75 * torch.randn(2, rows // 2, 3072, device="cuda").bfloat16()
    given, options = modulation(kind, x)[0], {"out_format": "fp8", "act_scale": 0.025}
    a, b = (nl.ops.adaln(x, *given, **options, impl=impl) for impl in ("cuda", "reference"))
    assert (a.codes != b.codes).sum() <= max(8, x.numel() / 100_000)


@pytest.mark.gpu
@pytest.mark.parametrize("out_format", ERRORS)
@pytest.mark.parametrize(("rows", "d"), [(700, 1104), (700, 10240), (2, 32768)])
def test_the_kernel_gives_the_codes_of_the_reference(out_format, rows, d):
    x = tokens(1, rows, d, device="cuda")
    given = modulation("broadcast", x)[0]
    a, b = (
        nl.ops.adaln(x, *given, out_format=out_format, impl=one) for one in ("cuda", "reference")
    )
    assert (parts(a)[0] != parts(b)[0]).float().mean() < 2e-3
    assert error(values(a), values(b)) < 0.2 * ERRORS[out_format]


@pytest.mark.gpu
def test_a_graph_replays_on_new_input_and_a_new_scale():
    x, act_scale = tokens(40, 256, device="cuda"), torch.full((1,), 0.025, device="cuda")
    out, graph = nl.ops.adaln(x, out_format="fp8", act_scale=act_scale), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nl.ops.adaln(x, out_format="fp8", act_scale=act_scale, out=out)
    x.normal_(), act_scale.mul_(3), graph.replay()
    assert same(out, nl.ops.adaln(x, out_format="fp8", act_scale=act_scale))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_the_last_of_more_than_two_billion_elements_are_right():
    x = torch.empty(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    for out_format in ("fp8", "nvfp4", "rotated_int8"):
        made, last = (nl.ops.adaln(one, one, out_format=out_format) for one in (x, x[-3:]))
        assert (made.codes[-3:] != last.codes).float().mean() < 2e-3
    chunks = nl.ops.split_modulation(x[1:].view(-1, 2, 4096), x[:2])
    assert torch.equal(chunks[1, -1], x[-1] + x[1])


@pytest.mark.parametrize("format", [None, "rotated_int8", "fp8", "rotated_nvfp4"])
@pytest.mark.parametrize(
    ("lead", "d", "is_gated"), [(3072, 12288, False), (6144, 18432, True), (24, 40, True)]
)
def test_columns_that_are_passed_come_before_an_activation(format, lead, d, is_gated, device):
    passed, x, up = tokens(2, 3, lead + 2 * d, device=device).split([lead, d, d], -1)
    hidden = nl.ops.swiglu(x, up) if is_gated else nl.ops.gelu(x)
    expected = nl.ops.quantize(torch.cat([passed, hidden], -1), out_format=format)
    with trace() as ran:
        made = activate(x, up if is_gated else None, passed, out_format=format)
    assert ran.chosen["produce"].name == ("cuda" if device.type == "cuda" else "reference")
    if format:
        made, expected = made.dequantize(), expected.dequantize()
    assert torch.equal(made, expected)
