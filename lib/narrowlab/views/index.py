"""One page that lists the runs under a folder."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from narrowlab.results import catalogue, store
from narrowlab.results.atomic import write_text
from narrowlab.results.labels import case_label
from narrowlab.results.wording import count, describe, few
from narrowlab.views.common import spell
from narrowlab.views.report import Report, load
from narrowlab.views.sections import templates

INDEX_FILE = "index.html"
MARK = "<title>Runs · narrowlab</title>"
UNREADABLE = "Could not be read"
KEPT = re.compile(r'<script type="application/json" id="runs">(.*?)</script>', re.S)
SHOWN_ANYWAY = ("formats", "shapes", "model", "device")


class Entry(NamedTuple):
    """What the page says of a run. The page keeps these, so that an update draws only new runs."""

    stamp: str  # of its result file
    group: str
    finding: str
    warnings: list[str] = []  # noqa: RUF012
    facts: dict[str, str] = {}  # noqa: RUF012
    parameters: dict[str, str] = {}  # noqa: RUF012
    has_report: bool = False


def write_index(root: Path, known: dict[str, Entry] | None = None) -> Path:
    """Also draws the report of a run that has none. Links are relative, so the folder can move."""
    if not (folders := catalogue.folders(root)):
        raise FileNotFoundError(f"there is no run under {root}; try narrowlab run micro")
    target = root / INDEX_FILE
    if target.exists() and MARK not in _text(target):
        raise FileExistsError(f"{target} is some other page; move it, or name another folder")
    entries = {}
    for folder in folders:
        kept = (known or {}).get(name := folder.relative_to(root).as_posix())
        entries[name] = kept if kept and kept.stamp == _stamp(folder) else _read(folder)
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, one in sorted(entries.items(), key=lambda run: _age(run[1]), reverse=True):
        groups[one.group][name] = one
    listed = {title: _rows(groups[title]) for title in sorted(groups, key=UNREADABLE.__eq__)}
    heading = f"{count(len(entries), 'run')}, by study, the newest first"
    page = templates().get_template("index.html.j2")
    write_text(target, page.render(heading=heading, groups=listed, entries=entries))
    return target


def update_indexes(folder: Path, report: Report) -> None:
    """Enter a run in each index that is above it. One that cannot be written costs no run."""
    for root in (folder := folder.resolve()).parents:
        with suppress(OSError, TypeError, ValueError):
            if (root / INDEX_FILE).is_file() and MARK in (page := _text(root / INDEX_FILE)):
                kept = json.loads(found[1]) if (found := KEPT.search(page)) else {}
                known = {name: Entry(*fields) for name, fields in kept.items()}
                known[folder.relative_to(root).as_posix()] = _entry(folder, report)
                write_index(root, known)


def _text(page: Path) -> str:
    return page.read_text(encoding="utf-8", errors="replace")


def _stamp(folder: Path) -> str:
    with suppress(OSError):
        written = (folder / store.RESULT_FILE).stat()
        return f"{written.st_mtime_ns:020} {written.st_size}"
    return ""


def _age(entry: Entry) -> tuple[str, str]:
    return entry.facts.get("Date", ""), entry.stamp


def _read(folder: Path) -> Entry:
    try:
        report = load(folder)
    except Exception as error:  # one odd run must not cost the list of all the others
        reason = str(error) if isinstance(error, OSError | ValueError) else describe(error)
        return Entry(_stamp(folder), UNREADABLE, reason.replace(f"{folder}/", ""))
    if not (folder / store.REPORT_FILE).exists():
        with suppress(OSError):  # it is someone else's, and is listed with no link
            report.save(folder / store.REPORT_FILE)
    return _entry(folder, report)


def _entry(folder: Path, report: Report) -> Entry:
    result = report.result
    cases = dict.fromkeys(case_label(row.case) for row in result.rows)
    facts = {"Cases": few(cases, 4), "Contenders": few(result.contenders, 12)}
    facts |= {name.title(): str(result.environment.get(name) or "") for name in ("device", "date")}
    parameters = {name: spell(value) for name, value in result.parameters.items()}
    group, has_report = f"{result.study}: {report.question}", (folder / store.REPORT_FILE).exists()
    about = report.finding, report.warnings, facts, parameters, has_report
    return Entry(_stamp(folder), group, *about)


def _rows(entries: dict[str, Entry]) -> list[dict[str, Any]]:
    """Each with the parameters in which the runs of its study differ."""
    values: dict[str, list[str]] = defaultdict(list)
    for one in entries.values():
        for name, value in one.parameters.items():
            values[name].append(value)
    telling = [name for name in values if len(set(values[name])) > 1 and name not in SHOWN_ANYWAY]
    rows = []
    for name, one in entries.items():
        own = "; ".join(f"{key} {one.parameters[key]}" for key in telling if key in one.parameters)
        url = quote(f"{name}/{store.REPORT_FILE}") if one.has_report else None
        rows.append({"name": name, "url": url, "entry": one, "facts": one.facts | {"With": own}})
    return rows
