"""The CUDA kernels compile, with no GPU, and the cache can be trusted."""

import pytest
import torch

from narrowlab.ops.weight_only import cuda
from narrowlab.runtime import nvrtc

pytestmark = pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")

PLAN = cuda.plan_simt(cuda.Problem(8, 64, 64, None, torch.bfloat16), 1, 132)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWLAB_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_every_kernel_compiles_for_every_architecture(capability, cache):
    for bits, activation, dtype in [
        (4, "swiglu", torch.bfloat16),
        (4, None, torch.float16),
        (8, "gelu", torch.bfloat16),
    ]:
        problem = cuda.Problem(bits, 1000, 11008, activation, dtype)
        plans = [cuda.plan_mma(problem, tokens, 132) for tokens in (2, 8, 32)]
        for plan in (*plans, cuda.plan_simt(problem, 2, 132), cuda.plan_decode(problem, 0, 132)):
            binary = nvrtc.cubin(plan.source, plan.defines, capability)
            assert binary.startswith(b"\x7fELF") and plan.source.encode() in binary
    assert len(list(cache.iterdir())) == 15


def test_the_cache_is_used_unless_it_is_damaged(cache, monkeypatch):
    expected = nvrtc.cubin(PLAN.source, PLAN.defines, (9, 0))
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert nvrtc.cubin(PLAN.source, PLAN.defines, (9, 0)) == expected
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert nvrtc.cubin(PLAN.source, PLAN.defines, (9, 0)) == expected


def test_a_cache_that_cannot_be_written_costs_a_warning(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("NARROWLAB_CACHE", str(cache / "file" / "below"))
    with pytest.warns(UserWarning, match="set NARROWLAB_CACHE"):
        assert nvrtc.cubin(PLAN.source, PLAN.defines, (9, 0))


def test_a_compile_error_shows_the_compilers_log():
    with pytest.raises(RuntimeError, match=r"weight_only.cuh.*undefined"):
        nvrtc.cubin(PLAN.source, {"BF16": 1}, (9, 0))
