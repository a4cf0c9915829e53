import threading

import pytest
import torch

import narrowlab as nl
from narrowlab.numerics import nvfp4
from narrowlab.numerics.swizzle import swizzle
from narrowlab.ops import PackedWeight, weight_only
from support import error, tokens

FORMATS = ["w4a16", "w8a16", "int4g32"]
BF16, FP16 = torch.bfloat16, torch.float16


def packed(n, k, format, device="cpu"):
    """Rows and blocks differ in size, so that a misplaced scale shows."""
    sizes = (torch.rand(n, k // 16) + 0.1).repeat_interleave(16, 1) * (torch.rand(n, 1) + 0.1)
    return nl.ops.quantize_weight((0.05 * torch.randn(n, k) * sizes).to(device), format)


@pytest.mark.parametrize("sigma", [0.0002, 0.002, 0.02, 0.2, 2])
def test_w4_error_does_not_depend_on_the_size_of_the_weights(sigma, device):
    weight = (sigma * torch.randn(256, 1024)).to(device, BF16)
    assert error(nl.ops.dequantize_weight(nl.ops.quantize_weight(weight)), weight) < 0.09


def test_w4_is_the_documented_layout():
    weight = torch.randn(130, 96)
    scale = weight.abs().max() / 2688
    codes, block_scales = nvfp4.encode(weight / scale, search=True)
    actual = nl.ops.quantize_weight(weight, "W4A16")
    assert all(map(torch.equal, actual, (codes, scale[None], swizzle(block_scales))))
    state = nl.quantize(torch.nn.Linear(96, 130), "w4a16").state_dict()
    assert state["weight_block_scales"].shape == actual.block_scales.shape == (256, 8)


def test_int4_is_the_documented_layout_and_gives_a_decoded_weight_back():
    codes, scales = torch.randint(-8, 8, (5, 256)), (torch.rand(5, 4) + 0.01).bfloat16().half()
    codes[:, ::128], codes[:, 64::128] = -8, 7
    weight = codes * scales.float().repeat_interleave(64, 1)
    actual = nl.ops.quantize_weight(weight, "int4g64")
    assert torch.equal(actual.codes, codes[:, ::2] + 8 + 16 * (codes[:, 1::2] + 8))
    assert torch.equal(actual.scales, scales) and actual.block_scales is None
    assert torch.equal(nl.ops.dequantize_weight(actual, torch.float32), weight)


@pytest.mark.parametrize("format", FORMATS)
def test_out_is_filled_and_returned(format, device):
    weight, x = packed(40, 64, format, device), tokens(2, 3, 64, device=device)
    decoded, y = x.new_empty(40, 64), x.new_empty(2, 3, 40)
    assert nl.ops.dequantize_weight(weight, out=decoded) is decoded
    assert nl.ops.weight_only_linear(x, weight, out=y) is y
    assert error(y, x.float() @ decoded.float().T) < 2**-7
    other = packed(40, 64, format, device)
    assert nl.ops.quantize_weight(decoded, format, out=other) is other
    assert error(nl.ops.dequantize_weight(other), decoded) < 0.05


@pytest.mark.parametrize("format", FORMATS)
def test_the_ops_compile_whole(format, device):
    def both(x, weight):
        return nl.ops.weight_only_linear(x, weight), nl.ops.dequantize_weight(weight)

    arguments = tokens(3, 64, device=device), packed(40, 64, format, device)
    fast = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, fast(*arguments), both(*arguments)))


W4, X = packed(64, 64, "w4a16"), tokens(2, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.quantize_weight(X[:, :40]), "K divisible by 16, got 40"),
        (lambda ops: ops.quantize_weight(X / 0), "NaN or infinity"),
        (lambda ops: ops.quantize_weight(X, "w4"), "the choices are w8a16, w4a16|did you mean"),
        (lambda ops: ops.weight_only_linear(X[:, :32], W4), r"shape \(\.\.\., 64\)"),
        (lambda ops: ops.weight_only_linear(X.to("meta"), W4), "codes is on cpu, but x is on meta"),
        (lambda ops: ops.weight_only_linear(X, W4, X[0].float()), "bias must be torch.bfloat16"),
        (lambda ops: ops.weight_only_linear(X, W4, out=X), "out must not overlap x"),
        (lambda ops: ops.weight_only_linear(X, W4, out=tokens(64, 2).T), "out must be contiguous"),
        (lambda ops: ops.weight_only_linear(X, W4._replace(block_scales=W4.codes)), "block_scales"),
        (lambda ops: ops.weight_only_linear(X, W4._replace(block_scales=None)), "torch.int8"),
        (lambda ops: ops.weight_only_linear(X, W4, impl="mma"), "needs an NVIDIA GPU"),
        (lambda ops: ops.weight_only_linear(X.clone().requires_grad_(), W4), "no gradient"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(nl.ops)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
def test_every_code_and_scale_decodes_bit_for_bit(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").repeat(127, 1)
    block_scales = torch.arange(127, dtype=torch.uint8, device="cuda")[:, None].repeat(1, 32)
    scales = torch.rand(127, device="cuda")
    for weight in (
        PackedWeight(codes, scales[:1], swizzle(block_scales)),
        PackedWeight(codes.view(torch.int8), scales),
        packed(37, 48, "w4a16", "cuda"),
        PackedWeight(codes, torch.randn(127, 4, device="cuda").half()),
        packed(37, 96, "int4g32", "cuda"),
    ):
        expected = nl.ops.dequantize_weight(weight, dtype, impl="reference")
        assert torch.equal(nl.ops.dequantize_weight(weight, dtype, impl="cuda"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["mma", "tiled", "simt", "decoded"])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("m", "k", "n", "activation", "dtype"),
    [
        (1, 32, 1, None, BF16),
        (2, 1056, 37, "gelu", FP16),
        (3, 11008, 200, "swiglu", BF16),
        (4, 4096, 130, "geglu", FP16),
        (7, 96, 4100, "swiglu", BF16),
        (13, 2080, 129, None, BF16),
        (70, 1120, 45, "geglu", BF16),
    ],
)
def test_kernels_agree_with_the_reference_and_write_only_their_output(
    impl, format, m, k, n, activation, dtype
):
    rows = n * (2 if activation in ("swiglu", "geglu") else 1)
    x, bias = tokens(m, k, device="cuda", dtype=dtype), tokens(rows, device="cuda", dtype=dtype)
    arguments = x, packed(rows, k, format, "cuda"), bias, activation
    guarded = x.new_full((m + 2, n), torch.nan)
    y = weight_only.linear(*arguments, impl=impl, out=guarded[1:-1])
    expected = weight_only.linear(*arguments, impl="reference")
    assert error(y, expected) < (2**-7 if impl == "decoded" or "int4" in format else 1e-3)
    assert guarded[0].isnan().all() and guarded[-1].isnan().all()


@pytest.mark.gpu
def test_a_thread_that_has_not_used_cuda_can_launch():
    weight, x = packed(64, 64, "w4a16", "cuda"), tokens(2, 64, device="cuda")
    expected, y = nl.ops.weight_only_linear(x, weight), x.new_zeros(2, 64)
    thread = threading.Thread(target=lambda: nl.ops.weight_only_linear(x, weight, out=y))
    thread.start()
    thread.join()
    assert torch.equal(y, expected)
