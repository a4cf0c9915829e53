"""Contact sheets to compare under a wipe slider. The page draws the difference maps itself."""

import base64
from dataclasses import dataclass
from typing import NamedTuple

from narrowlab.results.sheets import grid
from narrowlab.views.tables import Column, Table, Value


class Sheet(NamedTuple):
    name: str
    caption: str
    file: str  # beside the result file
    png: bytes

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass
class Pictures:
    sheets: list[Sheet]  # the reference first
    captions: list[str]  # one for each image of a sheet

    @property
    def grid(self) -> tuple[int, int]:
        return grid(len(self.captions))

    def or_missing(self) -> "Pictures | Table":
        lost: list[list[Value]] = [[sheet.file] for sheet in self.sheets if not sheet.png]
        return Table("missing", [Column("Not found beside result.json")], lost) if lost else self
