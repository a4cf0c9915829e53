"""8-bit attention against exact attention, and its kernels against its reference."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import narrowlab as nl
from narrowlab.bench import memory
from narrowlab.bench.attention.inputs import synthetic
from narrowlab.ops import self_check
from narrowlab.ops.attention import Quantized, attend, quantize
from narrowlab.ops.dispatch import FallbackWarning, NotApplicable, trace
from support import error, tokens

pytestmark = pytest.mark.filterwarnings("error::narrowlab.ops.dispatch.FallbackWarning")
LIMITS = {"fp8": 0.04, "bf16": 0.025}
both = pytest.mark.parametrize("pv", LIMITS)


def qkv(device, length=200, count=300, heads=2, kv_heads=2, width=64, batch=1, **dtype):
    shapes = (heads, length), (kv_heads, count), (kv_heads, count)
    return [tokens(batch, *shape, width, device=device, **dtype) for shape in shapes]


def exact(q, k, v, mask=None, is_causal=False, **options):
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
    biases = (seen.tril() if is_causal else seen).double().log()
    if mask is not None:
        biases = biases + (mask.double().log() if mask.dtype == torch.bool else mask)
    return sdpa(q.double(), k.double(), v.double(), biases, **options)


def miss(*arguments, pv="fp8", **options):
    y = nl.ops.attention(*arguments, pv=pv, **options)
    assert y.shape == arguments[0].shape and y.dtype == arguments[0].dtype
    return error(y, exact(*arguments, **options))


@both
@pytest.mark.parametrize("kind", ["gaussian", "outliers", "sink"])
def test_the_error_is_within_its_limit(device, kind, pv):
    q, k, v = [one.to(device, torch.bfloat16) for one in synthetic(kind, 8, 4096, 128)]
    assert LIMITS[pv] / 4 < miss(q[:, :, :64], k, v, pv=pv) < LIMITS[pv]


@both
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("length", "count"), [(1, 1), (77, 77), (1, 4097), (4097, 77), (129, 385), (385, 256)]
)
def test_any_lengths(device, length, count, is_causal, pv):
    inputs = qkv(device, length, count, heads=16 if length == 1 else 2, kv_heads=2, width=128)
    assert miss(*inputs, is_causal=is_causal, enable_gqa=True, pv=pv) < LIMITS[pv]


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_type_and_strides(device, dtype, pv):
    joined = tokens(2, 150, 3, 2, 64, device=device, dtype=dtype)
    q, k, v = joined.permute(2, 0, 3, 1, 4)
    assert miss(q, k, v, pv=pv) < LIMITS[pv]
    unaligned = torch.cat([k.flatten()[:1], k.flatten()])[1:].view(k.shape)
    others = q.contiguous(), unaligned, v.mT.contiguous().mT
    assert error(nl.ops.attention(*others, pv=pv), nl.ops.attention(q, k, v, pv=pv)) < 0.004


def test_any_rank_and_shared_keys(device):
    q, k, v = qkv(device, 40, 50, heads=4, kv_heads=4, batch=2)
    mask = torch.arange(50, device=device) < 30
    for change in (lambda x: x[0, 0], lambda x: x[0], lambda x: x.view(2, 2, 2, -1, 64)):
        assert miss(change(q), change(k), change(v), mask) < 0.04
    assert miss(q, k[:1, :1], v[:1, :1], mask) < 0.04


@pytest.mark.parametrize("scale", [0.03, -0.1, 0.0])
def test_any_scale(device, scale):
    assert miss(*qkv(device), scale=scale, pv="bf16") < 0.025


@both
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["padding", "by head", "expanded", "biases", "lowest"])
def test_a_key_mask_is_kept(device, kind, is_causal, pv):
    q, k, v = qkv(device, 260, 400, heads=4, batch=2)
    key = torch.arange(400, device=device)
    padding = torch.stack([key < 140, (key < 3) | (key >= 256)])[:, None, None]
    mask = {
        "padding": padding,
        "by head": (tokens(4, 1, 400, device=device) > 0) | (key == 0),
        "expanded": padding.expand(2, 4, 260, 400),
        "biases": tokens(2, 1, 1, 400, device=device).masked_fill(~padding, -torch.inf),
        "lowest": ~padding * q.new_tensor(torch.finfo(q.dtype).min),
    }[kind]
    assert miss(q, k, v, mask, is_causal, enable_gqa=True, pv=pv) < LIMITS[pv]


@both
def test_what_a_mask_hides_has_no_effect(device, pv):
    (q, k, v), mask = qkv(device), torch.arange(300, device=device) % 100 < 60
    spoiled = k.masked_fill(~mask[:, None], 1e30), v.masked_fill(~mask[:, None], torch.nan)
    call = partial(nl.ops.attention, q, attn_mask=mask, pv=pv)
    assert torch.equal(call(*spoiled), call(k, v))


@both
def test_a_row_that_sees_nothing_is_zero(device, pv):
    q, k, v = qkv(device, 300, batch=2)
    mask = torch.arange(300, device=device) >= torch.tensor([150, 300], device=device)[:, None]
    y = nl.ops.attention(q, k, v, mask[:, None, None], True, pv=pv)
    assert not y[1].any() and not y[0, :, :150].any()
    assert error(y[0, :, 150:], exact(q, k, v, mask[0], True)[0, :, 150:]) < LIMITS[pv]


@both
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1e5), (1, 1, 1e37), (1, 1, 1e-30), (1e5, 1e-5, 1), (0, 1, 1), (1, 0, 1)]
)
def test_any_magnitude(device, sizes, pv):
    inputs = [one * size for one, size in zip(qkv(device, heads=8, kv_heads=8), sizes, strict=True)]
    assert miss(*inputs, pv=pv) < LIMITS[pv]


@both
def test_zeros_stay_zero_and_huge_logits_pick_one_value(device, pv):
    q, k, v = qkv(device, 300)
    assert not nl.ops.attention(q * 0, k * 0, v * 0, pv=pv).any()
    k = torch.nn.functional.normalize(k, dim=3) * 1e6
    assert error(nl.ops.attention(k, k, v, pv=pv), v) < LIMITS[pv]


@both
def test_tiles_of_values_may_differ_widely(device, pv):
    q, k, v = qkv(device, count=640)
    sizes = q.new_tensor([1e-20, 1e10, 0, 1e9, 1]).repeat_interleave(128)[:, None]
    assert miss(q, k, v * sizes, pv=pv) < LIMITS[pv]


def test_keys_far_below_a_sink_still_count(device):
    q, k, v = qkv(device, 64, 2048, heads=4, kv_heads=4)
    mask = torch.zeros(2048, device=device).index_fill_(0, torch.tensor(0, device=device), 16)
    mask[1:128], v[:, :, 0] = -torch.inf, 0  # so the result is only theirs
    assert miss(q, k, v, mask) < 0.04


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_is_not_swallowed(device, spoiled):
    inputs = qkv(device)
    inputs[spoiled][0, 0, 7, 3] = torch.nan
    y = nl.ops.attention(*inputs)
    assert y[0, 0, 7].isnan().any() and y[0, 1].isfinite().all()


def test_what_the_kernels_cannot_take_runs_torchs_and_says_so(device):
    q, k, v = qkv(device, 20, 30)
    rows = tokens(20, 30, device=device) > -1
    for reason, arguments in [
        ("a row for each query", (q, k, v, rows)),
        ("64 or of 128", (q[..., :40], k[..., :40], v[..., :40])),
        ("of one shape", (q, k, v[..., :32])),
        ("bf16, fp16 or fp32", (q.double(), k.double(), v.double())),
        ("empty", (q[:, :, :0], k, v)),
        ("gradient", (q.clone().requires_grad_(), k, v)),
    ]:
        with pytest.warns(FallbackWarning, match=reason):
            y = nl.ops.attention(*arguments)
        assert torch.equal(y, sdpa(*arguments)) and y.requires_grad == (reason == "gradient")
    with pytest.warns(FallbackWarning):
        assert miss(q, k, v, rows.fill_diagonal_(True), True) < 0.01


def test_bad_arguments_are_named(device):
    q, k, v = qkv(device, 20, 30, heads=4)
    call = partial(nl.ops.attention, q, k, v, enable_gqa=True)
    for message, options in [
        ("did you mean 'bf16'", {"pv": "bfl16"}),
        ("it has cuda_wgmma, triton", {"impl": "flash"}),
        ("a row for each query", {"impl": "reference", "attn_mask": q.new_ones(20, 30)}),
        ("out must be", {"out": q[:, :2].clone()}),
        ("mask is on meta", {"attn_mask": torch.ones(30, device="meta")}),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**options)
    for options in ({"enable_gqa": False}, {"attn_mask": q.new_ones(1, 29)}):
        with pytest.raises(RuntimeError):  # torch's own
            call(**options)
    with pytest.raises(TypeError, match="k must be a tensor"):
        nl.ops.attention(q, None, v)


def test_out_has_either_layout_and_autocast_applies(device):
    q, k, v = qkv(device)
    expected = nl.ops.attention(q, k, v)
    assert expected.transpose(1, 2).is_contiguous()
    for out in (torch.empty_like(q), torch.empty_like(expected)):
        assert nl.ops.attention(q, k, v, out=out) is out and torch.equal(out, expected)
    with torch.autocast(q.device.type, torch.bfloat16):
        assert torch.equal(nl.ops.attention(q.float(), k.float(), v), expected)


def test_it_compiles_into_one_graph_for_any_length(device):
    def call(q, k, v, mask):
        return nl.ops.attention(q, k, v, mask, True, enable_gqa=True) + 1

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for length in range(100, 400, 30):
        given = *qkv(device, length, length, heads=4), torch.arange(length, device=device) != 5
        assert torch.equal(compiled(*given), call(*given))


@pytest.mark.gpu
@both
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_kernel_agrees_with_the_reference(is_causal, width, pv):
    q, k, v = qkv("cuda", 300, 500, heads=4, width=width, batch=2)
    mask = tokens(2, 2, 500, device="cuda").float().cumsum(2).clamp(max=0)
    arguments = q, k + 5, v, mask.masked_fill(mask < -9, -torch.inf), 0.1, pv
    made = quantize(*arguments, impl="cuda")
    self_check.compare(made, quantize(*arguments, impl="reference"))
    arguments, misses = (Quantized(*made), 300, is_causal, torch.float32), {}
    for impl in attend.impls:
        try:
            misses[impl] = error(attend(*arguments, impl=impl), attend.reference(*arguments))
        except NotApplicable as refusal:
            assert "Hopper" in refusal.reason or "FP8" in refusal.reason
    assert len(misses) > 1 and max(misses.values()) < 0.003, misses


@pytest.mark.gpu
@both
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_block_may_take_several_jobs(is_causal, pv):
    q, k, v = qkv("cuda", 400, 2700, heads=72, kv_heads=4, width=128)
    arguments = Quantized(*quantize(q, k, v, None, 0.1, pv)), 400, is_causal, torch.float32
    assert error(y := attend(*arguments), attend.reference(*arguments)) < 0.003
    assert torch.equal(y, attend(*arguments))


@pytest.mark.gpu
@both
def test_each_of_many_tiles_keeps_its_own_scales(pv):
    q, k, v = qkv("cuda", 200, 70 * 128, heads=2, width=128)
    sizes = (1 + torch.arange(70, device="cuda") % 7 / 2).repeat_interleave(128)[:, None]
    given = Quantized(*quantize(q, (k / sizes).to(k), (v * sizes).to(v), None, 0.1, pv))
    arguments = given, 200, False, torch.float32
    assert error(attend(*arguments), attend.reference(*arguments)) < 0.003


@pytest.mark.gpu
def test_a_graph_follows_its_inputs_and_old_memory_does_not_matter():
    inputs, mask = qkv("cuda"), torch.arange(300, device="cuda") < 250
    with trace() as ran:
        nl.ops.attention(*inputs, mask)
    assert "reference" not in str(ran)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.full((1 << 19,), 0x7F, dtype=torch.uint8, device="cuda")
        y = nl.ops.attention(*inputs, mask)
    for one in (*inputs, mask):
        one.copy_(one.flip(-1))
    graph.replay()
    assert torch.equal(y, nl.ops.attention(*inputs, mask))


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    q, k, v = qkv("cuda", 32768, 32768, width=128)
    nl.ops.attention(q, k, v)
    assert memory.extra_peak_bytes(lambda: nl.ops.attention(q, k, v), q.device) < 2.7 * q.nbytes
