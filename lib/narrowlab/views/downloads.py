"""A file that travels inside a report."""

from typing import NamedTuple
from urllib.parse import quote


class Download(NamedTuple):
    name: str
    text: str
    usage: str = ""  # a line of code that uses it

    @property
    def url(self) -> str:
        return f"data:text/plain;charset=utf-8,{quote(self.text)}"
