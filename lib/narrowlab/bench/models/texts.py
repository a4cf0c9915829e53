"""Text from a file or from prompts, the same however it was saved."""

import os
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from narrowlab.bench.pipelines.parameters import parse_prompts

TOPICS = ("execmodel", "objects", "types", "exceptions", "attribute-access", "compound")


def file_in(inputs: Any) -> Path | None:
    """The file that `inputs` names. One word with a suffix or a slash is meant as a file."""
    if not isinstance(inputs, str | os.PathLike):
        return None
    path = Path(inputs).expanduser()
    looks_it = re.fullmatch(r"\S*/\S*|\S+\.\w{1,5}|[^\n]*\.(txt|md)", str(inputs).strip())
    is_file = os.path.isfile(path)  # noqa: PTH113 (Path's own raises on a long prompt)
    return path if is_file or looks_it or isinstance(inputs, os.PathLike) else None


def lines_of(inputs: Any) -> list[str]:
    """Without blank lines or the spaces around a line; spaces are plain, and accents composed."""
    if path := file_in(inputs):
        if not path.is_file():
            raise ValueError(f"there is no file {path}; to mean a prompt, put it in a list")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
        if "\0" in text:
            raise ValueError(f"{path} is not UTF-8 text, as it holds NULs; save it as UTF-8")
        inputs = text.splitlines()
    lines = (line.replace("\N{NO-BREAK SPACE}", " ") for line in parse_prompts(inputs))
    return [unicodedata.normalize("NFC", line) for line in lines]


def manual() -> list[str]:
    """English prose that every Python has. Its lines are wrapped, so each topic becomes one."""
    return [" ".join(topics[name].split()) for name in TOPICS]
