"""Text from a file or from prompts, the same however it was typed or saved."""

import ast
import json
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any


def file_in(inputs: Any) -> Path | None:
    """The file that `inputs` names. One word with a suffix or a slash is meant as a file."""
    if not isinstance(inputs, str | os.PathLike):
        return None
    path = Path(inputs).expanduser()
    looks_it = re.fullmatch(r"\S*/\S*|\S+\.\w{1,5}|[^\n]*\.(txt|md|json)", str(inputs).strip())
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
        inputs = _listed(text) or text.splitlines()
    lines = (line.replace("\N{NO-BREAK SPACE}", " ") for line in _prompts(inputs))
    return [unicodedata.normalize("NFC", line) for line in lines]


def _prompts(value: Any) -> list[str]:
    """Commas belong to a prompt, so several come as lines, or as a list."""
    if isinstance(value, str):
        if (listed := _listed(value)) is None and re.fullmatch(r"\s*\[[^][]*,[^][]*\]\s*", value):
            raise ValueError(
                f"{value!r} is not a list, since its prompts lack their quotes; "
                """write '["a red fox", "a blue fox"]', or give one prompt a line"""
            )
        value = value.splitlines() if listed is None else listed
    lines = value if isinstance(value, list | tuple) else [value]
    if not (prompts := [text for line in lines if (text := str(line).strip("\ufeff \t"))]):
        raise ValueError("it is empty; give at least one prompt")
    return prompts


def _listed(text: str) -> list[Any] | None:
    """What `text` lists, if it is a list in JSON or in Python."""
    for read in (json.loads, ast.literal_eval) if text.lstrip().startswith(("[", "(")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(value := read(text.strip()), list | tuple):
                return list(value)
    return None
