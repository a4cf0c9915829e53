"""Contact sheets to compare under a wipe slider. The page draws the difference maps itself."""

import base64
from dataclasses import dataclass
from typing import NamedTuple

from narrowlab.results.sheets import grid


class Sheet(NamedTuple):
    name: str
    caption: str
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
