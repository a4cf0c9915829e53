"""The runs under a folder."""

from pathlib import Path

from narrowlab.results import store
from narrowlab.results.schema import Result


def runs(root: Path) -> dict[Path, Result | str]:
    """By folder, the newest first. One that cannot be read has the reason in its place."""
    found: list[tuple[str, int, Path, Result | str]] = []
    for file in root.rglob(store.RESULT_FILE):
        try:
            result, written = store.read(file), file.stat().st_mtime_ns
            found.append((str(result.environment.get("date", "")), written, file.parent, result))
        except (OSError, ValueError) as error:
            found.append(("", 0, file.parent, str(error).replace(str(file), file.name)))
    found.sort(key=lambda run: run[:3], reverse=True)
    return {folder: result for _, _, folder, result in found}
