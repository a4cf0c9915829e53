"""A recipe file: the format of each layer of one model. docs/recipes.md describes it."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from narrowlab.formats.base import Format
from narrowlab.formats.registry import BY_NAME, resolve
from narrowlab.results.atomic import write_text
from narrowlab.results.versioned import read_json
from narrowlab.results.wording import few, suggest

VERSION = 1


class Recipe(BaseModel):
    """Its keys are whole names, not patterns. A layer that it does not name stays as it is."""

    model_config = ConfigDict(extra="allow")  # for notes, such as the model and the budget

    version: Literal[1] = 1
    layers: dict[str, str]
    _label: str = "the recipe"

    @classmethod
    def read(cls, path: Path) -> Self:
        self = read_json(path, cls, "version", VERSION)
        self._label = str(path)
        return self

    def write(self, path: Path) -> None:
        fields = {"version": self.version, **(self.model_extra or {}), "layers": self.layers}
        write_text(path, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")

    def formats_for(self, names: Collection[str], custom: Iterable[Any]) -> dict[str, Format]:
        """By layer, for a model whose layers have these `names`."""
        if missing := [name for name in self.layers if name not in names]:
            raise ValueError(
                f"{self._label} is for another model: this one has no layer "
                f"{few(map(repr, missing))}; its layers are {few(map(repr, names)) or 'none'}"
            )
        known = {format.name: format for format in map(resolve, custom)}
        return {
            layer: known.get(name) or self._built_in(name) for layer, name in self.layers.items()
        }

    def _built_in(self, name: str) -> Format:
        try:
            return resolve(name)
        except ValueError:
            raise ValueError(
                f"{self._label} uses the format {name!r}, which is not built in; if it is yours, "
                f"pass formats=[my_format], or else {suggest(name, BY_NAME)}"
            ) from None


def as_recipe(format: Any) -> Recipe | None:
    """The recipe that the second argument of `quantize` is or names, if it does."""
    is_json = isinstance(format, str) and format.lower().endswith(".json")
    if is_json or isinstance(format, os.PathLike):
        return Recipe.read(Path(format).expanduser())
    return format if isinstance(format, Recipe) else None
