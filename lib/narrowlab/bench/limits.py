"""What a container, a Slurm job or a shell leaves this process of the machine's memory."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[tuple[int, str]]:
    """Each in bytes, with its name."""
    for file in _cgroup_files():
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            yield int(file.read_text()), "its cgroup"
    used = psutil.Process().memory_info()
    # These count what is mapped and never touched, and torch's libraries are gigabytes of that.
    for flag, kind, taken in (
        ("-v", resource.RLIMIT_AS, used.vms),
        ("-d", resource.RLIMIT_DATA, getattr(used, "data", 0)),
    ):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(0, most - taken), f"ulimit {flag}"


def _cgroup_files() -> Iterator[Path]:
    """Of version 2 or 1, for this process's group and for each above it, which binds it too."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / one / name for one in (own, *own.parents))
