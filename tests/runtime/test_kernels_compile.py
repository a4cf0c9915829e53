"""The producers and the int8 kernels compile, with no GPU, for every GPU that may run them."""

import pytest
import torch

from narrowlab.ops.decode import cuda as decode
from narrowlab.ops.decode.reference import TERNARY
from narrowlab.ops.gemm import wgmma
from narrowlab.ops.modulation import cuda as modulation
from narrowlab.ops.packed_gemm import gemv
from narrowlab.ops.producers import cuda as producers
from narrowlab.ops.producers.cuda import Input
from narrowlab.ops.producers.recipe import Recipe
from narrowlab.runtime import nvrtc

pytestmark = pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWLAB_CACHE", str(tmp_path))


def assert_compiles(name, defines, capability):
    binary = nvrtc.cubin(name, defines, capability)
    assert binary.startswith(b"\x7fELF") and name.encode() in binary


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_portable_kernels(capability):
    table = {"scale": Input(BF16, 8, 48), "scale_table": Input(FP32)}
    recipes = [
        (3072, table, Recipe("layer", 0, "int8", 256, None, BF16)),
        (17, {"up": Input(FP16, 64, 17)}, Recipe("swiglu", 0, None, 1, None, FP16)),
    ]
    if capability >= (8, 9):
        recipes += [
            (80, {"shift": Input(torch.uint8)}, Recipe("rms", 0, "e4m3", 1, 1.0, BF16)),
            (80, {"gains": Input(FP32)}, Recipe("gelu", 0, "nvfp4", 16, None, FP16)),
        ]
    for d, inputs, recipe in recipes:
        inputs = inputs | {"x": Input(recipe.dtype, 64, d)}
        assert_compiles("producers", producers.defines(d, inputs, recipe, 132, False), capability)
    for name, defines in [
        ("modulation", modulation.defines(6, 3072, FP32, FP32, BF16)),
        ("int8_unpack", decode.defines(3072, decode.Packing(TERNARY, False, 24))),
        (
            "int8_gemv",
            gemv.defines(9, 3072, 37, decode.Packing(5, False, 24), 132)
            | wgmma.epilogue_defines(FP16, FP32),
        ),
        ("int8_unrotate", {"D": 1088, "ROTATION": 64, "BF16": 1}),
    ]:
        assert_compiles(name, defines, capability)


def test_hopper_kernels():
    small, large = wgmma.TILES[0], wgmma.TILES[-1]
    assert_compiles("int8_gemm", wgmma.defines(small, FP32, BF16, False, 1), (9, 0))
    assert_compiles("int8_gemm", wgmma.defines(large, FP16, None, True, 256), (9, 0))
    assert_compiles("int8_gemm", wgmma.defines(large, BF16, BF16, True, 1), (9, 0))
    assert_compiles("int8_transpose", {"BF16": 1}, (9, 0))
