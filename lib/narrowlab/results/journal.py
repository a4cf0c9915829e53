"""Keeping a run's rows as they arrive, at a cost that does not grow with their number."""

import os
from copy import deepcopy
from pathlib import Path

from narrowlab.results import store
from narrowlab.results.atomic import blaming
from narrowlab.results.schema import Result

GROWTH = 1.5  # the result file is written whole when the rows have grown by this factor


class Journal:
    """In between, rows are appended to a file beside it, which `store.read` reads too."""

    def __init__(self, result: Result, folder: Path) -> None:
        """`result` is in `folder` already."""
        self.result, self.folder = result, folder
        self.saved = self.whole = len(result.rows)
        self.environment = deepcopy(result.environment)

    def save(self) -> None:
        rows = self.result.rows
        if len(rows) > GROWTH * self.whole or self.result.environment != self.environment:
            store.write(self.result, self.folder)
            self.saved = self.whole = len(rows)
            self.environment = deepcopy(self.result.environment)
        elif new := rows[self.saved :]:
            names = [name for row in new for name in row.artifacts]
            store.write_files({name: self.result.files[name] for name in names}, self.folder)
            path = self.folder / store.JOURNAL_FILE
            with blaming(path), path.open("a", encoding="utf-8") as file:
                file.writelines(f"{row.model_dump_json()}\n" for row in new)
                file.flush()
                os.fsync(file.fileno())
            self.saved = len(rows)
