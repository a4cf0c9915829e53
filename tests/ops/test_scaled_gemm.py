from functools import partial

import pytest
import torch

from narrowlab.numerics.minifloat import encode_e4m3
from narrowlab.ops.dispatch import Impl, Op, trace
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import scaled_gemm, wgmma
from narrowlab.runtime.device import ADA, BLACKWELL
from narrowlab.runtime.target import target_of
from support import error, needs_hopper, tokens

OPERANDS = {
    "int8": lambda x: (x * 40).clamp(-127, 127).to(torch.int8),
    "e4m3": encode_e4m3,
    "bf16": torch.Tensor.bfloat16,
}


def int8(codes, scales):
    return Matrix("int8", codes.shape[1], codes, scales)


def test_integer_sums_are_exact_beyond_fp32s_24_bits(device):
    b = torch.randint(100, 128, (5, 8208), dtype=torch.int8)
    b[:, 4104:] *= -1
    a, ones = torch.full((3, 8208), 127, dtype=torch.int8), torch.ones(5, device=device)
    y = scaled_gemm(int8(a.to(device), ones[:3]), int8(b.to(device), ones), None, torch.float32)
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
    if impl == "triton_tma":
        needs_hopper()
    if impl == "scaled_mm" and (reason := target_of(torch.device("cuda", 0)).lacks(ADA)):
        pytest.skip(reason)
    a, b = (OPERANDS[operand](torch.randn(rows, k, device="cuda")) for rows in (m, n))
    a, b = (Matrix(operand, k, one, torch.rand(len(one), device="cuda") + 0.5) for one in (a, b))
    for bias in (None, tokens(n, device="cuda") * 1000):
        arguments = a, b, bias, torch.bfloat16
        actual, expected = (scaled_gemm(*arguments, impl=one) for one in (impl, "reference"))
        assert error(actual, expected) < (3e-3 if operand == "e4m3" else 5e-4)
        if operand == "int8" and bias is None:
            assert torch.equal(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", wgmma.TILES, ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 16, 8), (33, 400, 37), (100, 256, 264), (4097, 48, 3080), (2177, 1552, 4360)],
)
def test_every_wgmma_tile_has_exact_sums_where_it_is_not_filled(tile, m, k, n):
    needs_hopper()
    only = Impl("wgmma", partial(wgmma.scaled_gemm, tile=tile))
    tiled = Op("gemm", scaled_gemm.reference, scaled_gemm.outputs, only)
    a, b = (torch.randint(-128, 128, (rows, k), device="cuda").char() for rows in (m, n))
    ones = torch.ones(max(m, n), device="cuda")
    sums = tiled(int8(a, ones[:m]), int8(b, ones[:n]), None, torch.float32, impl="wgmma")
    assert torch.equal(sums.double(), a.double() @ b.double().T)  # they stay under 2²⁴
    a_scales, b_scales = (torch.rand(rows, device="cuda") / 50 for rows in (m, n))
    for dtype, bias in [(torch.bfloat16, None), (torch.float16, tokens(n, device="cuda").half())]:
        arguments = int8(a, a_scales), int8(b, b_scales), bias, dtype
        expected = scaled_gemm(*arguments, impl="reference")
        assert torch.equal(tiled(*arguments, impl="wgmma"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("type", "needed"), [("nvfp4", BLACKWELL), ("e4m3", ADA)])
def test_a_kernel_multiplies_on_whatever_the_gpu_has_and_says_if_it_emulates(type, needed):
    a, b = (quantize_tokens(tokens(rows, 512, device="cuda"), type, 1) for rows in (130, 48))
    arguments = a, b, tokens(48, device="cuda"), torch.float32
    with trace() as ran:
        y = scaled_gemm(*arguments)
    assert "reference" not in str(ran) and ran.emulated == bool(target_of(y.device).lacks(needed))
    assert error(y, scaled_gemm(*arguments, impl="reference")) < (1e-5 if ran.emulated else 3e-3)
