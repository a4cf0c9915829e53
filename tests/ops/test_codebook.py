import warnings
from collections import OrderedDict

import pytest
import torch

from narrowlab.ops import codebook, entry, weight_only
from narrowlab.ops.codebook import CodebookWeight, cpu
from narrowlab.ops.codebook.public import matmul_packed_weight, pack_indices, unpack_indices
from narrowlab.ops.dispatch import FallbackWarning, NotApplicable, _warn_once, trace
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.native import _built
from narrowlab.runtime import cpp
from support import dense, error, quantized, tokens

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDTHS = range(1, 9)


def irregular(bits, n, k, device="cpu", norm_dtype=BF16):
    """Unsorted, uneven centroids and unequal norms, and the fp64 weight that they stand for."""
    indices, centroids = torch.randint(2**bits, (n, k)), torch.randn(2**bits) ** 3 / 50
    norms = (torch.rand(n) + 0.25).to(norm_dtype)
    parts = pack_indices(indices, bits=bits), norms, centroids
    weight = CodebookWeight(*(part.to(device) for part in parts), bits, n, k)
    return weight, (centroids.double()[indices] * norms.double()[:, None]).to(device)


def matmul(x, weight, **options):
    sizes = {"bits": weight.bits, "out_features": weight.n, "in_features": weight.k}
    return matmul_packed_weight(x, *weight[:3], **sizes | options)


@pytest.fixture(params=cpp.INSTRUCTION_SETS)
def native(request):
    if request.param not in cpp.instruction_sets():
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_stream_is_low_bit_first_with_no_padding_between_rows(bits):
    indices = torch.randint(2**bits, (5, 7))
    number = sum(int(value) << i * bits for i, value in enumerate(indices.flatten()))
    packed = pack_indices(indices, bits=bits)
    assert bytes(packed.tolist()) == number.to_bytes(-(-35 * bits // 8), "little")
    assert torch.equal(unpack_indices(packed, bits=bits, out_features=5, in_features=7), indices)


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_the_op_matches_upstream(bits, golden):
    vectors = golden("codebook")
    packed, expected = (
        pack_indices(vectors[f"w{bits}.indices"], bits=bits),
        vectors[f"w{bits}.y_a4"],
    )
    assert torch.equal(packed, vectors[f"w{bits}.packed"])
    weight = CodebookWeight(
        packed, vectors["row_norms"], vectors[f"w{bits}.centroids"], bits, 32, 256
    )
    # Upstream rounded the decoded weight to bf16, which moves the last place.
    y = matmul(vectors["x_a4"], weight, bias=vectors["bias"])
    torch.testing.assert_close(y, expected, rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_reference_and_the_cpu_kernels_are_exact_on_any_shape(bits, native):
    for m, k, n in [(1, 1, 1), (1, 1061, 37), (2, 7, 3), (5, 2080, 9), (80, 100, 70)]:
        (weight, exact), x, bias = irregular(bits, n, k), torch.randn(m, k), torch.randn(n) / 10
        for impl in (native, "reference"):
            y = matmul(x, weight, bias=bias, impl=impl)
            assert error(y, x.double() @ exact.T + bias) < 1e-6
            assert torch.equal(codebook.decode(weight, FP32, impl=impl), exact.float())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_cpu_kernel_rounds_as_torch_does(dtype, native):
    weight, _ = irregular(8, 40, 100)
    weight.centroids[:6] = torch.tensor(
        [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, -torch.inf, torch.nan]
    )
    weight.norms[:20] = 1
    ours, torchs = (codebook.decode(weight, dtype, impl=impl) for impl in (native, "reference"))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0, equal_nan=True)


def test_the_cpu_kernel_takes_torchs_thread_count_and_gives_the_same_sums(native):
    (weight, _), x, before = irregular(3, 301, 1001), torch.randn(5, 1001), torch.get_num_threads()
    ys = torch.empty(3, 5, 301)
    try:
        for threads, y in enumerate(ys, 1):
            torch.set_num_threads(threads)
            assert cpu.fill(native, y, x, weight) == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(ys[0], ys[1]) and torch.equal(ys[0], ys[2])


@pytest.mark.parametrize(("bits", "group"), [(4, 0), (8, 0), (4, 32), (4, 128)])
def test_the_weight_only_formats_run_on_the_cpu_kernel(bits, group, native):
    for m, k, n, activation in [(1, 1072, 130, None), (5, 48, 260, "swiglu")]:
        k += -k % (group or 1)
        sizes = torch.rand(n, k // 16).repeat_interleave(16, 1)  # so that a misplaced scale shows
        weight = weight_only.quantize(torch.randn(n, k) * sizes, bits, group)
        arguments = torch.randn(m, k), weight, torch.randn(n), activation
        ys = (weight_only.linear(*arguments, impl=impl) for impl in (native, "reference"))
        assert error(*ys) < 1e-5


@pytest.mark.skipif(not torch.cpu._is_amx_tile_supported(), reason="needs a CPU with AMX")
def test_many_bf16_rows_go_to_amx():
    (weight, exact), x, bias = irregular(3, 37, 100), tokens(65, 100), torch.randn(37)
    with trace() as ran:
        assert error(matmul(x, weight, bias=bias), x.double() @ exact.T + bias) < 2**-7
    assert str(ran) == "matmul=amx"


def test_without_a_compiler_the_references_run_after_one_notice(monkeypatch):
    (weight, exact), x = irregular(4, 8, 256), tokens(2, 256)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(entry, "plans", OrderedDict())
    _built.cache_clear()
    _warn_once.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as notices, trace() as ran:
            warnings.simplefilter("always")
            for name in ("w4a16", "codebook4a4", "convrotint4"):
                quantized(dense(), name)(x)
            y = matmul(x, weight)
        with pytest.raises(NotApplicable, match=r"needs a C\+\+ compiler"):
            matmul(x, weight, impl="portable")
    finally:
        _built.cache_clear()
    assert [notice.category for notice in notices] == [FallbackWarning]
    assert "CXX names 'no-such-compiler'" in str(notices[0].message)
    assert {impl.name for impl in ran.chosen.values()} == {"reference"}
    assert error(y, x.double() @ exact.T) < 2**-8


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_any_layout_of_x_and_any_mix_of_types(dtype, device):
    weight, exact = irregular(3, 37, 96, device, norm_dtype=FP16)
    wide, bias = tokens(200, 200, device=device, dtype=dtype), torch.randn(37, device=device)
    unaligned = wide.flatten()[1:289].view(3, 96)
    for x in (
        wide[0, :96],
        wide[:96, :70].T,
        wide[:6, 8::2].view(2, 3, 96),
        unaligned,
        wide[:0, :96],
    ):
        out = x.new_empty(*x.shape[:-1], 37)
        assert matmul(x, weight, bias=bias, out=out) is out
        assert torch.equal(out, matmul(x.clone(), weight, bias=bias))
        assert not x.numel() or error(out, x.double() @ exact.T + bias) < 2**-7
    shifted = torch.cat([weight.indices[:1], weight.indices])[1:]
    assert torch.equal(
        matmul(unaligned, weight._replace(indices=shifted)), matmul(unaligned, weight)
    )


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_centroids_need_not_fit_fp16(size, device):
    weight, exact = irregular(6, 16, 64, device, norm_dtype=FP32)
    weight = weight._replace(centroids=weight.centroids * size, norms=weight.norms / size)
    x = tokens(3, 64, device=device, dtype=FP16)
    assert error(matmul(x, weight), x.double() @ exact.T) < 2**-9


def test_one_compiled_graph_serves_many_batch_sizes(device):
    (weight, _), bias = irregular(5, 40, 64, device), tokens(40, device=device)
    fast = torch.compile(matmul, fullgraph=True, backend="aot_eager")
    for m in (1, 2, 3, 5, 8, 16, 17, 33, 64, 100):
        x = tokens(m, 2, 64, device=device)
        assert torch.equal(fast(x, weight, bias=bias), matmul(x, weight, bias=bias))


W, X = irregular(3, 64, 64)[0], tokens(2, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: matmul(X, W._replace(indices=W.indices[1:])), "must hold 1536 bytes .* not 1535"),
        (lambda: matmul(X, W._replace(indices=W.indices.char())), "packed must be torch.uint8"),
        (lambda: matmul(X, W._replace(norms=W.norms[1:])), r"row_norms .* shape \(64,\)"),
        (lambda: matmul(X, W._replace(centroids=W.centroids[1:])), r"centroids .* shape \(8,\)"),
        (lambda: matmul(X, W._replace(centroids=W.centroids.half())), "must be torch.float32"),
        (lambda: matmul(X, W, bits=9), "bits must be from 1 to 8, not 9"),
        (lambda: matmul(X, W, bits=3.0), "bits must be a whole number"),
        (lambda: matmul(X, W, out_features=-64, in_features=-64), "out_features must be from 1"),
        (lambda: matmul(X[:, :32], W), r"shape \(\.\.\., 64\)"),
        (lambda: matmul(X.double(), W), "x must be .* or torch.float32, not torch.float64"),
        (lambda: matmul(X.to("meta"), W), "packed is on cpu, but x is on meta"),
        (lambda: matmul(X, W, bias=X[0, 1:]), r"bias .* shape \(64,\)"),
        (lambda: matmul(X, W, out=X), "out must not overlap x"),
        (lambda: matmul(X, W, impl="mma"), "needs an NVIDIA GPU"),
        (lambda: matmul(X.clone().requires_grad_(), W), "no gradient"),
        (lambda: pack_indices(torch.tensor([[0, 8]]), bits=3), "from 0 to 7, not 0 to 8"),
        (lambda: pack_indices(X, bits=3), "integers, not torch.bfloat16"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def with_levels(weight):
    levels = torch.randint(-127, 128, weight.centroids.shape, dtype=torch.int8)
    step = torch.rand(1, device=weight.norms.device)
    return weight._replace(centroids=levels.to(step.device), step=step)


@pytest.mark.parametrize(
    ("bits", "m", "k", "n"),
    [(2, 1, 32, 1), (3, 13, 1056, 37), (4, 40, 3072, 1100), (3, 70, 48, 37)],
)
def test_int8_products_equal_the_reference(bits, m, k, n, device):
    weight = with_levels(irregular(bits, n, k, device)[0])
    codes = torch.randint(-127, 128, (m, k), dtype=torch.int8, device=device)
    arguments = Matrix("int8", k, codes, torch.rand(m, device=device)), weight, None, FP32
    expected = codebook.linear_int8(*arguments, impl="reference")
    assert torch.equal(codebook.linear_int8(*arguments), expected)
    if device.type == "cuda":
        assert torch.equal(codebook.linear_int8(*arguments, impl="decoded_int8"), expected)


@pytest.mark.gpu
class TestCuda:
    @pytest.mark.parametrize("bits", WIDTHS)
    def test_decoding_is_bit_for_bit(self, bits):
        for n, k, dtype in [(37, 1061, BF16), (5, 3, FP32), (130, 256, FP16)]:
            weight, exact = irregular(bits, n, k, "cuda")
            guarded = exact.new_full((n * k + 16,), torch.nan, dtype=dtype)
            decoded = codebook.decode(weight, dtype, impl="cuda", out=guarded[8:-8].view(n, k))
            assert torch.equal(decoded, exact.float().to(dtype))
            assert guarded[:8].isnan().all() and guarded[-8:].isnan().all()

    @pytest.mark.parametrize("bits", WIDTHS)
    @pytest.mark.parametrize(
        ("impl", "m", "k", "n", "dtype"),
        [
            ("mma", 1, 32, 1, BF16),
            ("mma", 7, 5152, 2900, FP16),
            ("mma", 13, 1056, 37, BF16),
            ("mma", 70, 3072, 1100, BF16),
            ("wgmma", 1, 128, 4, FP16),
            ("tiled", 640, 256, 3072, BF16),
            ("tiled", 500, 2944, 3072, BF16),
            ("tiled", 1000, 1408, 4100, BF16),
            ("simt", 1, 1061, 37, FP32),
            ("simt", 6, 100, 3, BF16),
            ("decoded", 70, 257, 37, FP16),
        ],
    )
    def test_kernels_are_right_and_write_only_their_output(self, bits, impl, m, k, n, dtype):
        weight, exact = irregular(bits, n, k, "cuda")
        x, bias = tokens(m, k, device="cuda", dtype=dtype), tokens(n, device="cuda", dtype=dtype)
        guarded = x.new_full((m + 2, n), torch.nan)
        y = matmul(x, weight, bias=bias, impl=impl, out=guarded[1:-1])
        expected, terms = x.double() @ exact.T + bias, x.double().square() @ exact.T.square()
        # Rounding the result, and each weight, moves it by a share of its size, and of the term's.
        allowed = max(torch.finfo(dtype).eps, 1e-6) * (
            expected.abs() + bias.abs() + 2 * terms.sqrt()
        )
        assert ((y - expected).abs() <= allowed).all()
        assert guarded[0].isnan().all() and guarded[-1].isnan().all()

    @pytest.mark.parametrize("m", [1, 512])
    def test_no_decoded_weight_outlives_a_call(self, m):
        weight, x = irregular(4, 1024, 1024, "cuda")[0], tokens(m, 1024, device="cuda")
        matmul(x, irregular(4, 1024, 1024, "cuda")[0])  # cuBLAS takes its workspace once
        before = torch.cuda.memory_allocated()
        matmul(x, weight)
        assert torch.cuda.memory_allocated() == before

    @pytest.mark.xdist_group("tens of gigabytes")
    def test_a_weight_beyond_two_to_the_32_elements(self):
        n, k = 2**16 + 8, 2**16
        tail, exact = irregular(3, 8, k, "cuda")
        indices = torch.cat([tail.indices.new_zeros((n - 8) * k * 3 // 8), tail.indices])
        weight = tail._replace(indices=indices, norms=tail.norms.repeat(n // 8), n=n)
        x = tokens(2, k, device="cuda")
        for impl in ("mma", "tiled", "simt", "decoded"):
            assert error(matmul(x, weight, impl=impl)[:, -8:], x.double() @ exact.T) < 2**-7
        torch.cuda.empty_cache()
