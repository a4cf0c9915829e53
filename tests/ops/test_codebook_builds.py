"""The codebook's CPU kernel, under AddressSanitizer, and how it is built."""

import os
import subprocess

import pytest
import torch

from narrowlab.runtime import cpp
from narrowlab.runtime.binaries import Unavailable
from support import ROOT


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
    with pytest.raises(Unavailable, match=r"compiler false \(exit status 1\)"):
        cpp.library("codebook_cpu", "portable")
