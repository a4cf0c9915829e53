"""Writing a file so that readers see the old one or the new one, never a part."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRATCH, LOCK = "narrowlab-partial-", ".lock"


class CannotWrite(OSError):
    """Names the file, and not its scratch copy."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"

    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # IPython shows this instead of our call stack


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A folder that goes when the block ends. If the process is killed, the next one removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    for left in parent.glob(f"{SCRATCH}*"):
        with suppress(OSError), (left / LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which a living writer holds
            shutil.rmtree(left)
    (scratch := parent / f"{SCRATCH}{secrets.token_hex(6)}").mkdir()
    try:
        with (scratch / "new").open("w") as lock:
            with suppress(OSError):  # where there are no locks, nothing is ever taken for dead
                fcntl.flock(lock, fcntl.LOCK_EX)
                (scratch / "new").rename(scratch / LOCK)
            (scratch / "files").mkdir()
            yield scratch / "files"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it over `path` if the block succeeds."""
    path = path.resolve()  # write through a symbolic link, not over it
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; name a file")
    with blaming(path), scratch_in(path.parent) as folder:
        (scratch := folder / "part").touch()
        mode = (path if path.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.chmod(mode)  # some writers make their files private
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
