"""Reading a JSON file that says which version of its format it has."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from narrowlab.results.wording import first_problem

Model = TypeVar("Model", bound=BaseModel)


def read_json(path: Path, model: type[Model], key: str, newest: int) -> Model:
    """The version is under `key`. Every error names the file and the cause."""
    if not path.is_file():
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    try:
        fields = json.loads(path.read_bytes())  # bytes, so that a BOM or UTF-16 is understood
    except ValueError as error:
        raise ValueError(f"cannot read {path}: truncated, or not JSON ({error})") from None
    version = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(version, int | float):
        kind = model.__name__.lower()
        raise ValueError(f"cannot read {path}: it has no {key} number, so it is not a {kind}")
    if version > newest:
        raise ValueError(
            f"cannot read {path}: it has {key} {version}, and this narrowlab reads up to "
            f"{newest}; upgrade narrowlab"
        )
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise ValueError(f"cannot read {path}: it is damaged ({first_problem(error)})") from None
