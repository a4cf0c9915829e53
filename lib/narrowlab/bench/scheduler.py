"""Reaching a dask.distributed cluster, or starting one. Dask is imported only when asked for."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import narrowlab
from narrowlab.bench.limits import memory_limits
from narrowlab.results.wording import describe
from narrowlab.runtime import device as devices

LOCAL = "local"
LOOPBACK = "127.0.0.1"
VISIBLE = "CUDA_VISIBLE_DEVICES"
CONNECT_TIMEOUT_S = 30


class Capacity(NamedTuple):
    """Of a device."""

    memory_bytes: int
    cache_bytes: int
    limit: str = ""  # what keeps its memory so low


def capacity(device: torch.device) -> Capacity:
    limits = () if device.type == "cuda" else memory_limits()
    memory_bytes, limit = min([(devices.memory_bytes(device), ""), *limits])
    return Capacity(memory_bytes, devices.cache_bytes(device), limit)


def parse(value: Any) -> str:
    """Reads `local`, an address, or a cluster or client object that is in the notebook."""
    address = getattr(getattr(value, "scheduler", None), "address", value)
    text = str(getattr(value, "scheduler_address", address)).strip()
    if text.lower() != LOCAL and not re.fullmatch(r"(\w+://)?[^\s/]+:\d{1,5}/?", text):
        raise ValueError(f"{value!r} is neither 'local' nor an address such as tcp://node:8786")
    if not find_spec("distributed"):
        raise ValueError(
            "it needs dask.distributed; run pip install 'narrowlab[cluster]', "
            "or pip install -e '.[cluster]' in a checkout"
        )
    return LOCAL if text.lower() == LOCAL else text.removesuffix("/")


@contextmanager
def connect(cluster: str, device: str, timeout_s: float) -> Iterator[Any]:
    """A dask client. A local cluster lives as long as the block; any other is left running."""
    from distributed import Client

    with ExitStack() as stack:
        target = stack.enter_context(_local(device)) if cluster == LOCAL else cluster
        try:
            client = Client(target, timeout=min(timeout_s, CONNECT_TIMEOUT_S), set_as_default=False)
        except OSError as error:
            raise ValueError(f"no scheduler answers at {cluster} ({describe(error)})") from None
        stack.callback(client.close)
        yield client


def remote_devices(address: str, timeout_s: float) -> dict[str, Capacity]:
    """Those of one of the scheduler's workers, best first."""
    with connect(address, "", timeout_s) as client:
        if not client.nthreads():
            print(f"Waiting up to {timeout_s:g} s for a worker to join {address}")
        try:
            theirs, found = client.submit(_describe, pure=False).result(timeout_s)
        except TimeoutError:
            raise ValueError(
                f"no worker of {address} was free within {timeout_s:g} s; "
                "start one, or raise timeout"
            ) from None
        except Exception as error:
            raise ValueError(
                f"{address} cannot run our tasks ({describe(error)}); "
                "install this narrowlab where its scheduler and workers run"
            ) from None
    if theirs != _versions():
        raise ValueError(f"its workers have {theirs}, and this process has {_versions()}")
    return found


def _versions() -> str:
    """Cases travel as pickles, which need both to match."""
    return "narrowlab {} on Python {}.{}".format(narrowlab.__version__, *sys.version_info)


def _describe() -> tuple[str, dict[str, Capacity]]:
    return _versions(), {name: capacity(torch.device(name)) for name in devices.available()}


def local_workers(device: str) -> dict[str, dict[str, str]]:
    """The name and environment of each. A GPU's worker sees it alone, and so as `cuda:0`."""
    if not device.startswith("cuda"):
        return {device: {}}
    indices, visible = range(torch.cuda.device_count()), os.environ.get(VISIBLE)
    gpus = visible.split(",") if visible else list(map(str, indices))
    return {f"cuda:{index}": {VISIBLE: gpus[index].strip()} for index in indices}


@contextmanager
def _local(device: str) -> Iterator[Any]:
    import dask.config
    from distributed import Nanny, Scheduler, SpecCluster

    hidden = {"host": LOOPBACK, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    options = hidden | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    workers = {
        name: {"cls": Nanny, "options": options | {"env": env}}
        for name, env in local_workers(device).items()
    }
    scheduler = {"cls": Scheduler, "options": hidden | {"port": 0}}
    before = dict(os.environ)
    try:
        # By default dask holds its workers to one thread, through this process's environment.
        with (
            dask.config.set({"distributed.nanny.pre-spawn-environ": {}}),
            SpecCluster(workers, scheduler, silence_logs=logging.ERROR) as cluster,
        ):
            yield cluster
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
