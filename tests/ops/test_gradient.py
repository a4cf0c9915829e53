import pytest
import torch

import narrowlab as nl
from narrowlab.bench.layers import input_gradient
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.scaled_gemm.gradient import float_gradient, int8_gradient
from support import dense, error, needs_hopper, quantized, tokens


@pytest.mark.parametrize("name", ["convrot8", "convrotint4"])
@pytest.mark.parametrize("n", [37, 512])
def test_the_int8_backward_adds_under_one_percent(device, name, n):
    original, x, upstream = dense(256, n, device=device), tokens(70, 256), tokens(70, n)
    original.weight[0] = 0  # its scale is 1, which must not drown the other rows
    x, upstream = x.to(device), upstream.to(device)
    exact, fast = quantized(original, name), quantized(original, f"{name}+backward=int8")
    assert torch.equal(fast(x), exact(x))
    gradients = [input_gradient(lambda f, x: f(x), layer, x, upstream) for layer in (fast, exact)]
    assert 0.003 < error(*gradients) < 0.01


def test_only_integer_formats_have_an_int8_backward():
    with pytest.raises(ValueError, match="no option 'backward=int8'"):
        nl.quantize(dense(), "w8a8fp8+backward=int8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k", "rotation"), [(1, 16, 48, 16), (130, 144, 1088, 64), (1537, 1040, 3072, 256)]
)
def test_kernels_agree_with_the_references(m, n, k, rotation, dtype):
    codes = torch.randint(-127, 128, (n, k), dtype=torch.int8, device="cuda")
    scales = (0.5 + torch.rand(n, device="cuda")) / 1000
    codes[3], scales[3] = 0, 1
    arguments = tokens(m, n, device="cuda", dtype=dtype), Matrix("int8", k, codes, scales), rotation
    for op, impl, tolerance in [(float_gradient, "cuda", 2**-7), (int8_gradient, "wgmma", 5e-4)]:
        expected = op(*arguments, impl="reference")
        assert error(op(*arguments, impl="steps"), expected) < tolerance
        if impl == "wgmma":
            needs_hopper()
        assert error(op(*arguments, impl=impl), expected) < tolerance
