"""The size check counts what a container, a job or a shell leaves of the machine's memory."""

import resource

import psutil
import pytest

from narrowlab.bench import ParameterError, limits
from narrowlab.studies import micro

LAYER = {"device": "cpu", "shapes": "1x16384x16384", "formats": "convrot8", "cache": "warm"}


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "500000000", "job/step/memory.max": "max"}),
        ("0::/as/the/host/sees/it", {"memory.max": "500000000"}),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "500000000"}),
    ],
)
def test_a_cgroup_limits_the_size(cgroups, membership, files):
    micro.Parameters.resolve(**LAYER)
    for name, text in (files | {"membership": membership}).items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(f"{text}\n")
    with pytest.raises(ParameterError, match=r"cpu has 0\.5 GB under its cgroup"):
        micro.Parameters.resolve(**LAYER)


def test_ulimit_limits_the_size():
    before = resource.getrlimit(resource.RLIMIT_AS)
    micro.Parameters.resolve(**LAYER)
    most = psutil.Process().memory_info().vms + 500_000_000
    resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    try:
        with pytest.raises(ParameterError, match=r"cpu has 0\.5 GB under ulimit -v"):
            micro.Parameters.resolve(**LAYER)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
