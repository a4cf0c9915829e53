"""Every kernel compiles, with no GPU, for each architecture that may be given it."""

import pytest
import torch

pytest.importorskip("triton")

from cross_compile import compiled_for
from narrowlab.ops.decode import triton_streams
from narrowlab.ops.gemm import triton_tiled, triton_tma
from narrowlab.ops.tokens import triton_fused

KIB_OF_SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
BF16 = torch.bfloat16


@pytest.mark.parametrize("architecture", KIB_OF_SHARED_MEMORY)
def test_portable_kernels_compile_and_fit(architecture):
    x, scales = torch.empty(2048, 3072, dtype=BF16), torch.empty(2048)
    codes = torch.empty(2048, 3072, dtype=torch.uint8)
    with compiled_for(architecture) as kernels:
        triton_fused.quantize_tokens(x, "int8", 256)
        triton_fused.quantize_tokens(x.view(-1, 12288), "int8", 256)
        for operand in (codes.view(torch.int8), x):
            triton_tiled.scaled_gemm(operand, scales, operand, scales, None, BF16)
        triton_streams.unpack_ints(codes, torch.empty(2048, 32), 6)
        triton_streams.unpack_trits(codes, torch.empty(2048, 24), 3072)
        triton_streams.scale_rows(codes.view(torch.int8), scales, BF16)
        if architecture >= 89:
            triton_fused.quantize_tokens(x, "nvfp4", 256)
            triton_fused.quantize_tokens(x, "e4m3", 1)
            triton_streams.unpack_nvfp4(codes, codes)
            triton_tiled.scaled_gemm(codes[:1], scales, codes, scales, None, BF16)
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= KIB_OF_SHARED_MEMORY[architecture] * 1024
    assert "mma" in kernels[2].asm["ptx"]


def test_hopper_gemm_feeds_int8_wgmma_from_tma():
    codes, scales = torch.empty(4096, 3072, dtype=torch.int8), torch.empty(4096)
    with compiled_for(90) as kernels:
        triton_tma.scaled_gemm(codes, scales, codes, scales, scales.bfloat16(), BF16)
    ptx = kernels[0].asm["ptx"]
    assert "wgmma.mma_async" in ptx and ".s32.s8.s8" in ptx and "cp.async.bulk.tensor" in ptx
    assert kernels[0].metadata.shared <= 113 * 1024  # or two programs would not fit side by side
