"""One page that lists the runs under a folder."""

from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from narrowlab.results import catalogue, store
from narrowlab.results.atomic import write_text
from narrowlab.results.schema import Result
from narrowlab.results.wording import count, describe
from narrowlab.views.report import draw
from narrowlab.views.sections import templates
from narrowlab.views.tables import Column, Link, Table, Value

INDEX_FILE = "index.html"
MARK = "<title>Runs · narrowlab</title>"
UNREADABLE = "Could not be read"


def write_index(root: Path) -> Path:
    """Also draws the report of a run that has none. Links are relative, so the folder can move."""
    if not (runs := catalogue.runs(root)):
        raise FileNotFoundError(f"there is no run under {root}; try narrowlab run micro")
    target = root / INDEX_FILE
    if target.exists() and MARK not in target.read_text(encoding="utf-8", errors="replace"):
        raise FileExistsError(f"{target} is some other page; move it, or name another folder")
    groups: dict[str, list[list[Value]]] = defaultdict(list)
    for folder, result in runs.items():
        title, row = _entry(folder, folder.relative_to(root).as_posix(), result)
        groups[title].append(row)
    columns = list(map(Column, ("Run", "Finding", "Device", "Date")))
    titles = sorted(groups, key=lambda title: title == UNREADABLE)
    heading = f"{count(len(runs), 'run')}, by study, the newest first"
    tables = {title: Table("runs", columns, groups[title]) for title in titles}
    write_text(
        target, templates().get_template("index.html.j2").render(heading=heading, tables=tables)
    )
    return target


def _entry(folder: Path, name: str, result: Result | str) -> tuple[str, list[Value]]:
    if isinstance(result, str):
        return UNREADABLE, [name, result, None, None]
    try:
        report = draw(result)
    except Exception as error:  # one odd run must not cost the list of all the others
        return UNREADABLE, [name, describe(error), None, None]
    if not (folder / store.REPORT_FILE).exists():
        report.save(folder / store.REPORT_FILE)
    return f"{result.study}: {report.question}", [
        Link(name, quote(f"{name}/{store.REPORT_FILE}")),
        " ".join([*report.warnings, report.finding]),
        result.environment.get("device"),
        result.environment.get("date"),
    ]
