import pytest
import torch

from narrowlab.numerics import hadamard, minifloat, nvfp4
from narrowlab.ops.quantize import quantize_tokens
from support import error, tokens

ERRORS = {"int8": 0.01, "int4": 0.17, "e4m3": 0.028, "nvfp4": 0.1}


def decoded(quantized):
    return quantized.values() * quantized.scales[:, None]


@pytest.mark.parametrize("type", ERRORS)
def test_small_and_large_tokens_both_survive(type, device):
    x = tokens(3, 1024, device=device) * torch.tensor([[1e-20], [1], [1e20]]).to(device).bfloat16()
    restored = hadamard.rotate(decoded(quantize_tokens(x, type, 256)), 256)
    for actual, expected in zip(restored, x, strict=True):
        assert error(actual, expected) < ERRORS[type]


def test_rotation_may_pass_the_top_of_fp16(device):
    x = (hadamard.matrix(256, torch.float32, torch.device("cpu"))[:2] * 16 * 6e4).half().to(device)
    restored = hadamard.rotate(decoded(quantize_tokens(x, "int8", 256)), 256)
    assert error(restored, x) < 1e-3


def test_codes_match_upstream(golden):
    vectors = golden("convrot")
    codes, scales = quantize_tokens(vectors["x"], "int8", 256)[2:4]
    assert torch.equal(codes, vectors["convrot8.act_codes"])
    torch.testing.assert_close(scales, vectors["convrot8.act_scales"], rtol=1e-6, atol=0)
    packed, block_scales = nvfp4.encode(vectors["x_rot"].float())
    assert torch.equal(packed, vectors["convrot4.act_packed"])
    assert torch.equal(block_scales, vectors["convrot4.act_block_scales"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("type", "k", "rotation", "dtype"),
    [
        *(("int8", k, hadamard.block_size(k), torch.bfloat16) for k in (16, 96, 576, 3072, 3840)),
        *(
            ("int8", k, hadamard.block_size(k), torch.bfloat16)
            for k in (10944, 12288, 16400, 32768)
        ),
        ("int8", 16384, 256, torch.float32),
        ("int8", 1024, 64, torch.float16),
        ("int8", 1024, 1, torch.bfloat16),
        ("int4", 3072, 256, torch.bfloat16),
        ("e4m3", 3072, 1, torch.bfloat16),
        ("nvfp4", 3072, 256, torch.bfloat16),
        ("nvfp4", 1024, 256, torch.float32),
        ("nvfp4", 96, 1, torch.float16),
    ],
)
@pytest.mark.parametrize("impl", ["auto", "triton"])
def test_kernels_give_the_codes_of_the_reference(impl, type, k, rotation, dtype):
    x = tokens(2501 if k == 3072 else 67, k, device="cuda", dtype=dtype)
    actual = quantize_tokens(x, type, rotation, impl=impl)
    expected = quantize_tokens(x, type, rotation, impl="reference")
    assert (actual.codes != expected.codes).float().mean() < 1e-3
    assert error(actual.scales, expected.scales) < 1e-3
    assert error(decoded(actual), decoded(expected)) < 0.05 * ERRORS[type]


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["cuda", "triton"])
def test_every_fp16_value_takes_its_e4m3_code(impl):
    values = torch.arange(2**16, device="cuda").to(torch.int16).view(torch.float16)
    x = values.where(values.abs() <= 448, 0).view(64, 1024)
    x = torch.cat([x, x.new_full((64, 16), 448)], 1)  # which makes each scale 1
    expected = minifloat.decode_e4m3(minifloat.encode_e4m3(x.float()))
    assert torch.equal(quantize_tokens(x, "e4m3", 1, impl=impl).values(), expected)
