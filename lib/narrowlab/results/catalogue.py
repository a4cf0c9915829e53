"""The runs under a folder."""

import os
from pathlib import Path

from narrowlab.results import store
from narrowlab.results.schema import Result


def folders(root: Path) -> list[Path]:
    """`os.walk` passes over a folder that cannot be read, or that goes while it looks."""
    return sorted(Path(folder) for folder, _, files in os.walk(root) if store.RESULT_FILE in files)


def runs(root: Path) -> dict[Path, Result | str]:
    """By folder, the newest first. One that cannot be read has the reason in its place."""
    found: list[tuple[str, int, Path, Result | str]] = []
    for file in map(store.result_path, folders(root)):
        try:
            result, written = store.read(file), file.stat().st_mtime_ns
            found.append((str(result.environment.get("date", "")), written, file.parent, result))
        except (OSError, ValueError) as error:
            found.append(("", 0, file.parent, str(error).replace(str(file), file.name)))
    found.sort(key=lambda run: run[:3], reverse=True)
    return {folder: result for _, _, folder, result in found}


def pair(before: Path | None, after: Path | None) -> tuple[Path, Path]:
    """Two runs to compare. One that is left out is the nearest of the same study."""
    after = after or _newest("after", before)
    return before or _newest("before", after), after


def _newest(parameter: str, other: Path | None) -> Path:
    """The newest run of the same study as `other`; for `before`, the newest that precedes it."""
    root, study = store.reports_root(), other and store.read(other).study
    folders = [
        folder.resolve()
        for folder, result in runs(root).items()
        if isinstance(result, Result) and study in (None, result.study)
    ]
    if other and (taken := store.result_path(other).parent.resolve()) in folders:
        at = folders.index(taken)
        folders = folders[at + 1 :] if parameter == "before" else folders[:at]
    if not folders:
        which = f"{'earlier' if parameter == 'before' else 'later'} run of {study}"
        raise ValueError(f"{parameter}: {root} has no {which if study else 'run'}; name a run")
    return folders[0]
