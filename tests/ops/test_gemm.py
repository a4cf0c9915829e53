import pytest
import torch

from narrowlab.numerics.minifloat import encode_e4m3
from narrowlab.ops.gemm import scaled_gemm, wgmma
from narrowlab.ops.nvfp4_gemm import nvfp4_gemm
from narrowlab.ops.tokens import quantize_tokens
from narrowlab.runtime.device import HOPPER, capability
from support import error, tokens

OPERANDS = {
    "int8": lambda x: (x * 40).clamp(-127, 127).to(torch.int8),
    "e4m3": encode_e4m3,
    "bf16": torch.Tensor.bfloat16,
}


def test_integer_sums_are_exact_beyond_fp32s_24_bits(device):
    b = torch.randint(100, 128, (5, 8208), dtype=torch.int8)
    b[:, 4104:] *= -1
    a, ones = torch.full((3, 8208), 127, dtype=torch.int8), torch.ones(5, device=device)
    y = scaled_gemm(a.to(device), ones[:3], b.to(device), ones, None, torch.float32)
    assert torch.equal(y.cpu().long(), a.long() @ b.long().T)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("impl", "operand", "m", "k", "n"),
    [
        ("triton", "int8", 1, 48, 37),
        ("triton", "int8", 33, 1040, 1),
        ("triton", "int8", 1537, 272, 1401),
        ("triton", "e4m3", 17, 272, 37),
        ("triton", "bf16", 130, 272, 37),
        ("triton_tma", "int8", 4097, 1040, 3080),
        ("triton_tma", "e4m3", 1537, 272, 1544),
        ("triton_tma", "bf16", 1537, 272, 1544),
        ("scaled_mm", "e4m3", 33, 272, 48),
    ],
)
def test_kernels_agree_with_the_reference_on_ragged_tiles(impl, operand, m, k, n):
    a, b = (OPERANDS[operand](torch.randn(rows, k, device="cuda")) for rows in (m, n))
    a_scales, b_scales = (torch.rand(rows, device="cuda") + 0.5 for rows in (m, n))
    for bias in (None, tokens(n, device="cuda") * 1000):
        arguments = a, a_scales, b, b_scales, bias, torch.bfloat16
        actual, expected = (scaled_gemm(*arguments, impl=one) for one in (impl, "reference"))
        assert error(actual, expected) < (3e-3 if operand == "e4m3" else 5e-4)
        if operand == "int8" and bias is None:
            assert torch.equal(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", wgmma.TILES, ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 16, 8), (33, 400, 37), (4097, 48, 3080), (2177, 1552, 4360)]
)
def test_every_wgmma_tile_has_exact_sums_where_it_is_not_filled(tile, m, k, n):
    if capability(torch.device("cuda")) != HOPPER:
        pytest.skip("needs a Hopper GPU")
    a, b = (torch.randint(-128, 128, (rows, k), device="cuda").char() for rows in (m, n))
    ones = torch.ones(max(m, n), device="cuda")
    sums = wgmma.scaled_gemm(a, ones[:m], b, ones[:n], None, torch.float32, tile=tile)
    assert torch.equal(sums.double(), a.double() @ b.double().T)  # they stay under 2²⁴
    a_scales, b_scales = (torch.rand(rows, device="cuda") / 50 for rows in (m, n))
    for dtype, bias in [(torch.bfloat16, None), (torch.float16, tokens(n, device="cuda").half())]:
        arguments = a, a_scales, b, b_scales, bias, dtype
        expected = scaled_gemm(*arguments, impl="reference")
        assert torch.equal(wgmma.scaled_gemm(*arguments, tile=tile), expected)


@pytest.mark.gpu
def test_nvfp4_is_exact_on_whatever_the_gpu_has():
    a, b = (quantize_tokens(tokens(rows, 512, device="cuda"), "nvfp4", 1) for rows in (130, 48))
    arguments = *a, *b, tokens(48, device="cuda"), torch.float32
    assert error(nvfp4_gemm(*arguments), nvfp4_gemm(*arguments, impl="reference")) < 1e-5
