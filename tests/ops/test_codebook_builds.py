"""The codebook's native code: built for every GPU, and run under AddressSanitizer on the CPU."""

import os
import subprocess

import pytest
import torch

from narrowlab.ops.codebook import cuda
from narrowlab.ops.shuffle import cuda as shuffle
from narrowlab.runtime import cpp, nvrtc
from support import ROOT

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


@pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")
@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_every_kernel_compiles_for_every_architecture(capability):
    cases = [
        (cuda.plan_mma, 8, 7, FP16, FP16),
        (cuda.plan_mma, 32, 3, INT8, FP32),
        (cuda.plan_simt, 1, 5, FP32, FP32),
        (cuda.plan_decode, 0, 4, BF16, BF16),
    ]
    cases += [(cuda.plan_wgmma, m, 4, BF16, BF16) for m in (112, 256) if capability == (9, 0)]
    plans = [
        planner(cuda.Problem(bits, 1000, 1024, x, y, BF16, FP32), tokens, 132)[:2]
        for planner, tokens, bits, x, y in cases
    ]
    for source, defines in (*plans, ("shuffle", shuffle.plan(3072, BF16, True, 99 << 10).defines)):
        binary = nvrtc.cubin(source, defines, capability)
        assert binary.startswith(b"\x7fELF") and source.encode() in binary


@pytest.mark.parametrize("instruction_set", cpp.instruction_sets())
def test_the_cpu_kernel_stays_inside_its_buffers(instruction_set, tmp_path):
    flags = ["-std=c++17", "-O0", "-pthread", "-fsanitize=address", "-I", ROOT / "csrc"]
    source, program = ROOT / "tests" / "ops" / "codebook_cpu_main.cpp", tmp_path / "driver"
    command = [*cpp.compiler(), *flags, *cpp.INSTRUCTION_SETS[instruction_set]]
    subprocess.run([*command, source, "-o", program], check=True)

    def run(*arguments):
        # Looking for leaks needs ptrace, which containers withhold.
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
        return subprocess.run(
            [program, *arguments], capture_output=True, text=True, env=environment
        )

    clean, short = run(), run("short")
    assert (clean.returncode, clean.stdout) == (0, "672 calls\n"), clean.stderr
    assert short.returncode and "heap-buffer-overflow" in short.stderr


def test_the_instruction_set_follows_torchs(monkeypatch):
    for torchs, ours in [("AVX512", 3), ("AVX2", 2), ("DEFAULT", 1), ("SVE256", 1)]:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", torchs.strip)
        assert cpp.instruction_sets.__wrapped__() == ["avx512", "avx2", "portable"][-ours:]


def test_a_compiler_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(cpp.Unavailable, match=r"compiler false \(exit status 1\)"):
        cpp.library("codebook_cpu", "portable")
