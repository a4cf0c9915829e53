"""Compiled kernels, kept on disk under a hash of everything that went into them."""

import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from narrowlab.results.atomic import replacing

DIGEST_BYTES = 32


class Unavailable(RuntimeError):
    """Its text says why, and follows "the kernel"."""


class BuildFailed(Unavailable):
    """A kernel that should have served did not compile."""


def folder() -> Path:
    if chosen := os.environ.get("NARROWLAB_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowlab"


def cached(name: str, suffix: str, ingredients: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or gave before for `ingredients` with the same repr."""
    key = hashlib.sha256(repr(ingredients).encode()).hexdigest()
    path = folder() / f"{name}-{key[:32]}{suffix}"
    if binary := _read(path):
        return binary
    binary = build()
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(binary + hashlib.sha256(binary).digest())
    except OSError as error:
        warnings.warn(
            f"kernels are compiled anew in each process, since {path.parent} cannot be written "
            f"({error.strerror}); set NARROWLAB_CACHE to another folder",
            stacklevel=1,
        )
    return binary


def _read(path: Path) -> bytes | None:
    """Loaders trust what they are given, so a damaged file counts as absent."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    binary, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None
