"""Compiling needs no GPU, and the cache can be trusted."""

import pytest
import torch

from narrowlab.runtime import nvrtc
from narrowlab.runtime.binaries import Unavailable
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.target import Target

pytestmark = pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")


def binary(defines=(("BF16", 1),), argument_bytes=40):
    target = Target(torch.device("cuda", 0), HOPPER, HOPPER)
    return nvrtc.binary("int8_transpose", dict(defines), target, argument_bytes)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWLAB_CACHE", str(tmp_path))
    return tmp_path


def test_the_cache_is_used_unless_it_is_damaged(cache, monkeypatch):
    expected = binary()
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert binary() == expected
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert binary() == expected


def test_a_cache_that_cannot_be_written_costs_a_warning(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("NARROWLAB_CACHE", str(cache / "file" / "below"))
    with pytest.warns(UserWarning, match="set NARROWLAB_CACHE"):
        assert binary()


def test_a_compile_error_shows_the_compilers_log():
    with pytest.raises(Unavailable, match=r"half.cuh.*undefined"):
        binary(defines=())


def test_arguments_of_another_size_than_the_kernels_are_refused():
    with pytest.raises(Unavailable, match="the host packs 48 bytes"):
        binary(argument_bytes=48)


@pytest.mark.parametrize(
    ("wanted", "real", "chosen"),
    [
        ((9, 0), (9, 0), "sm_90a"),
        ((10, 3), (10, 3), "sm_100"),
        ((12, 1), (12, 1), "sm_120"),
        ((13, 0), (13, 0), "compute_120"),
        ((8, 6), (9, 0), "compute_86"),
    ],
)
def test_a_card_that_nvrtc_does_not_know_gets_code_that_it_can_run(wanted, real, chosen):
    known_to_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]
    assert nvrtc.architecture(wanted, real, known_to_12_8) == chosen
