"""The `quantization_config`: what a user asks for, or what a saved model holds."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from enum import StrEnum
from typing import Any, Self
from weakref import WeakValueDictionary

from narrowlab.convert.patterns import Patterns, as_list
from narrowlab.convert.recipe import Recipe, as_recipe
from narrowlab.formats.base import Format
from narrowlab.formats.custom import Custom
from narrowlab.formats.registry import resolve

# The libraries drop a config that is passed for a saved model, so its formats are found here.
OWN_FORMATS: WeakValueDictionary[str, Format] = WeakValueDictionary()


class Method(StrEnum):
    NARROWLAB = "narrowlab"


class Settings:
    """Takes the arguments of `nl.quantize`, less the model."""

    saved: dict[str, Any] | None = None  # the entry of a saved model's config.json

    def __init__(
        self,
        format: Any,
        include: Patterns = None,
        exclude: Patterns = None,
        min_features: int = 0,
        *,
        convolutions: bool = False,
        embeddings: bool = False,
        formats: Iterable[Any] = (),
    ) -> None:
        self.quant_method = Method.NARROWLAB
        self.format: Any = as_recipe(format)
        if isinstance(format, Mapping):
            self.format = {key: _resolve(format[key]) for key in as_list(format, "a mapping")}
        elif self.format is None:
            self.format = _resolve(format)
        self.include = None if include is None else as_list(include, "include")
        self.exclude = as_list(exclude, "exclude")
        self.min_features = min_features
        self.convolutions, self.embeddings = convolutions, embeddings
        self.formats = [_resolve(one) for one in formats]

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if "version" in fields:  # checked on loading, when the file's name is known
            self = cls({})
            self.saved = fields
        elif "recipe" in fields:
            self = cls(Recipe(layers=fields.pop("recipe")), **fields)
        else:
            self = cls(**fields)
        return (self, unused) if return_unused_kwargs else self

    def to_dict(self) -> dict[str, Any]:
        method = {"quant_method": Method.NARROWLAB.value}
        if self.saved is not None:
            return method | deepcopy(self.saved)
        fields: dict[str, Any]
        if isinstance(self.format, Recipe):
            fields = {"recipe": dict(self.format.layers)}
        elif isinstance(self.format, dict):
            fields = {"format": {key: one.name for key, one in self.format.items()}}
        else:
            fields = {"format": self.format.name}
        options = "include", "exclude", "min_features", "convolutions", "embeddings"
        return method | fields | {name: deepcopy(getattr(self, name)) for name in options}

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.to_dict() == other.to_dict()


def _resolve(format: Any) -> Format:
    resolved = resolve(format)
    if isinstance(resolved, Custom):
        OWN_FORMATS[resolved.name] = resolved
    return resolved


def is_ours(config: object) -> bool:
    """Whether a model's `quantization_config` is this backend's."""
    is_saved = isinstance(config, Mapping) and config.get("quant_method") == Method.NARROWLAB
    return is_saved or isinstance(config, Settings)
