"""The CPU's int8 kernels against the references: as built, under AddressSanitizer, and on Arm."""

import os
import shutil
import struct
import subprocess

import pytest
import torch

from narrowlab.numerics import packing
from narrowlab.ops import native
from narrowlab.ops.dispatch import trace
from narrowlab.ops.matrix import Matrix
from narrowlab.ops.quantize import cpu as quantize
from narrowlab.ops.quantize import quantize_tokens
from narrowlab.ops.scaled_gemm import cpu, scaled_gemm
from narrowlab.runtime import cpp
from support import ROOT, dense, error, quantized, tokens

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SETS, FLAGS = native.LIBRARIES["int8_cpu"]
FUNCTIONS = ["quantize", "unpack", "gemm", "finish"]
ARM, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
WAYS = [(way, one) for way in ("built", "sanitized") for one in SETS]
WAYS += [pytest.param(("arm", one), marks=pytest.mark.slow) for one in ("neon_dot", "portable")]


@pytest.fixture(scope="module", params=WAYS, ids="-".join)
def kernel(request, tmp_path_factory):
    """An instruction set. Unless it is `built` as users have it, calls go to another process."""
    way, name = request.param
    if way != "arm" and not cpp.has(name):
        pytest.skip(f"this CPU has no {name}")
    if way == "built":
        yield name
        return
    if way == "arm" and not (shutil.which(ARM) and shutil.which(EMULATOR)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    compiler = (
        [ARM, "-O3", "-static"] if way == "arm" else [*cpp.compiler(), "-O1", "-fsanitize=address"]
    )
    program, source = tmp_path_factory.mktemp(way) / "driver", ROOT / "tests/ops/int8_cpu_main.cpp"
    flags = ["-std=c++17", "-pthread", "-I", ROOT / "csrc", *FLAGS, *cpp.flags_for(name)]
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    # Looking for leaks needs ptrace, which containers withhold.
    options = {"env": os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}, "stdin": -1, "stdout": -1}
    with (
        subprocess.Popen([EMULATOR] * (way == "arm") + [program], **options) as driver,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(native, "call_int8", lambda _, *call: remotely(driver, *call))
        yield name
    assert driver.returncode == 0


def remotely(driver, function, tensors, *sizes):
    numbers = FUNCTIONS.index(function), len(sizes) + 1, 3, *sizes, len(tensors)
    driver.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))
    buffers = [
        bytearray() if one is None else one.view(-1).view(torch.uint8).numpy() for one in tensors
    ]
    for buffer in buffers:
        driver.stdin.write(struct.pack("q", len(buffer)) + bytes(buffer))
    driver.stdin.flush()
    assert all(driver.stdout.readinto(buffer) == len(buffer) for buffer in buffers)


def int8(rows, k):
    """The first rows are the ends of the range, whose products would saturate 16-bit sums."""
    codes = torch.randint(-128, 128, (rows, k), dtype=torch.int8)
    codes[:1], codes[1:2] = -128, 127
    return Matrix("int8", k, codes, torch.rand(rows) / 100)


def packed(bits, n, k, group):
    width = 2 if bits == "ternary" else bits
    codes = torch.randint(3 if bits == "ternary" else 2**bits, (n, k), dtype=torch.uint8)
    ratios = torch.rand(n, k // group) * 140 / (2 ** (width - 1) - 1) if group else None
    if bits == "ternary":
        return Matrix(bits, k, packing.pack_trits(codes), torch.rand(n), None, ratios, width)
    return Matrix("packed", k, packing.pack_bits(codes, bits), torch.rand(n), None, ratios, bits)


def test_products_have_the_bits_of_the_reference(kernel):
    for m, k, n in [
        (1, 1, 1),
        (2, 100, 37),
        (7, 1024, 13),
        (13, 257, 6),
        (1, 32, 4097),
        (3, 48, 4200),
        (70, 8208, 9),
    ]:
        a, b = int8(m, k), int8(n, k)
        for bias, dtype in [(None, FP32), (tokens(n), BF16), (tokens(n).half(), FP16)]:
            expected = scaled_gemm.reference(a, b, bias, dtype)
            assert torch.equal(cpu.scaled_gemm(kernel, a, b, bias, dtype), expected)
            if k > 1 and cpu._has_exact_sums():
                assert torch.equal(cpu.in_bands(kernel, a, b, bias, dtype), expected)


@pytest.mark.parametrize("bits", ["ternary", *range(2, 9)])
def test_packed_weights_give_the_bits_of_the_reference(kernel, bits):
    for m, k, n, group in [(1, 16, 1, 16), (3, 1152, 37, 128), (8, 96, 5, 32), (2, 256, 6, 0)]:
        a, b = int8(m, k), packed(bits, n, k, group * (bits != 8))
        assert torch.equal(cpu.unpack(kernel, b), b.values())
        assert torch.equal(
            cpu.scaled_gemm(kernel, a, b, None, FP32), scaled_gemm.reference(a, b, None, FP32)
        )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_tokens_take_the_codes_of_the_reference(kernel, dtype):
    sizes = torch.tensor([0, 1e-6, 1e-3, 1, 1, 1e4])[:, None]
    for k, type, rotation in [
        (17, "int8", 1),
        (20, "int8", 4),
        (48, "int4", 16),
        (1088, "int8", 64),
        (3072, "int8", 256),
    ]:
        x = (torch.randn(6, k) * sizes).to(dtype)
        actual = quantize.quantize_tokens(kernel, x, type, rotation)
        expected = quantize_tokens.reference(x, type, rotation)
        # The order of a rotation's sums may move a value that lies on a boundary.
        assert (actual.codes != expected.codes).sum() <= (rotation > 1) * x.numel() // 1000
        assert all(error(*pair) < 1e-6 for pair in zip(actual.scales, expected.scales, strict=True))
    x[3, 5], x[4, 9] = torch.nan, torch.inf
    scales = quantize.quantize_tokens(kernel, x, "int8", 256).scales
    assert scales.isfinite().tolist() == [True, True, True, False, False, True]


@pytest.mark.skipif(not cpp.has("avx512_vnni"), reason="needs VNNI")
@pytest.mark.parametrize("name", ["convrot8", "convrotint4"])
def test_many_tokens_go_to_onednn_and_give_the_same_bits(name):
    layer, x = quantized(dense(256, 4097), name), tokens(200, 256)
    with trace() as ran:
        y = layer(x)
    assert str(ran) == "quantize=avx512_vnni, gemm=onednn" and not ran.emulated
    assert torch.equal(y, torch.cat([layer(rows) for rows in x.split(7)]))


def test_the_result_does_not_depend_on_the_threads():
    layer, x, before = (
        quantized(dense(2048, 1030), "convrotint4"),
        tokens(9, 2048),
        torch.get_num_threads(),
    )
    try:
        ys = [torch.set_num_threads(threads) or layer(x) for threads in (1, 2, 5)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(ys[0], ys[1]) and torch.equal(ys[0], ys[2])
