"""Run folders and their result files."""

import json
import os
import secrets
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from narrowlab.results.atomic import replacing, write_text
from narrowlab.results.schema import SCHEMA, Result, Row
from narrowlab.results.versioned import read_json

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
JOURNAL_FILE = "rows.jsonl"  # the rows since the result file was last written
LOG_FILE = "worker.log"
ABANDONED_S = 60  # a run fills the empty result file that it claims within moments
WORKSPACE_MARK = ".narrowlab"  # `narrowlab init` leaves it beside the notebooks
# `narrowlab run` sets these for its notebook: where runs go, and a file that lists those made.
ROOT_VARIABLE, LIST_VARIABLE = "NARROWLAB_REPORTS", "NARROWLAB_RUN_LIST"


def result_path(run: Path) -> Path:
    """`run` is a run's folder, or its result file."""
    return run / RESULT_FILE if run.is_dir() else run


def read(run: Path) -> Result:
    path = result_path(run)
    later = _journal(path.with_name(JOURNAL_FILE)) if path.name == RESULT_FILE else []
    result = read_json(path, Result, "schema", SCHEMA)  # second, as it may take them in meanwhile
    if later and not result.complete:
        result.rows = list({row.key: row for row in (*result.rows, *later)}.values())
    named = (path.with_name(name) for row in result.rows for name in row.artifacts)
    result.files = {file.name: file.read_bytes() for file in named if file.is_file()}
    return result


def _journal(path: Path) -> list[Row]:
    """Up to a line that a kill or a full disk cut short."""
    rows = []
    with suppress(FileNotFoundError, ValueError), path.open("rb") as lines:
        for line in lines:
            rows.append(Row.model_validate_json(line))
    return rows


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != content:
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)


def write(result: Result, folder: Path) -> None:
    """Strict JSON with one row a line, which keeps diffs of reference runs readable."""

    def dump(value: Any, indent: int | None = None) -> str:
        return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)

    write_files(result.files, folder)
    fields = result.model_dump(mode="json", by_alias=True)
    rows = ",\n".join(f"    {dump(row)}" for row in fields.pop("rows"))
    sections = dump(fields.pop("sections"))
    head = dump(fields, indent=2).removesuffix("\n}")
    text = f'{head},\n  "rows": [\n{rows}\n  ],\n  "sections": {sections}\n}}\n'
    write_text(folder / RESULT_FILE, text)
    (folder / JOURNAL_FILE).unlink(missing_ok=True)


def workspace(start: Path) -> Path | None:
    """The folder made by `narrowlab init` that holds `start`."""
    folders = (start.resolve(), *start.resolve().parents)
    return next((folder for folder in folders if (folder / WORKSPACE_MARK).is_file()), None)


def reports_root() -> Path:
    """`reports/` in the workspace, or else in the checkout, or else in the working directory."""
    if named := os.environ.get(ROOT_VARIABLE):
        return Path(named)
    checkout = Path(__file__).resolve().parents[3]
    is_checkout = (checkout / "lib" / "narrowlab").is_dir() and (checkout / "notebooks").is_dir()
    return (workspace(Path.cwd()) or (checkout if is_checkout else Path.cwd())) / "reports"


def fresh_name(study: str) -> Path:
    """A dated folder that does not exist yet. Its random end keeps simultaneous runs apart."""
    return reports_root() / f"{study}-{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}"


def _is_abandoned(folder: Path) -> bool:
    with suppress(OSError):
        claimed = (folder / RESULT_FILE).stat()
        return not claimed.st_size and time.time() - claimed.st_mtime > ABANDONED_S
    return False


def check_free(folder: Path) -> None:
    if not _is_abandoned(folder) and any(
        (folder / name).exists() for name in (RESULT_FILE, REPORT_FILE)
    ):
        raise FileExistsError(
            f"out: {folder} already holds a run; name another folder "
            "(to go on with an interrupted run, name its folder as resume)"
        )
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"out: {folder} is a file; name a folder")


def claim(study: str, out: Path | None) -> Path:
    """A folder that no other run has: `out`, or a new dated one."""
    folder = out or fresh_name(study)
    check_free(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _is_abandoned(folder):
            (folder / RESULT_FILE).unlink()
        (folder / RESULT_FILE).touch(exist_ok=False)  # atomic, so two runs cannot both succeed
    except OSError as error:
        raise OSError(f"out: cannot start a run in {folder} ({error.strerror})") from None
    if listing := os.environ.get(LIST_VARIABLE):
        with Path(listing).open("a", encoding="utf-8") as file:
            print(folder.resolve(), file=file)
    return folder


def start(result: Result, out: Path | None) -> Path:
    """Claim a folder and write `result` there. If that fails, the folder is free again."""
    folder = claim(result.study, out)
    try:
        write(result, folder)
    except BaseException:
        discard(result, folder)
        raise
    return folder


def discard(result: Result, folder: Path) -> None:
    """Take back a run that has measured nothing."""
    for name in (*result.files, LOG_FILE, REPORT_FILE, RESULT_FILE):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # it holds files of the user's
        folder.rmdir()
