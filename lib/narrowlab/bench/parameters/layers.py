"""The parameters of a study of linear layers."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import PlainSerializer
from torch import nn

from narrowlab.bench import shapes as sets
from narrowlab.bench.parameters.common import ParameterError, Parameters, parsed
from narrowlab.bench.parameters.fields import Shapes, Sizes, read_shapes
from narrowlab.bench.parameters.formats import WithFormats
from narrowlab.bench.timing import CACHE_MULTIPLE

DEFAULT_M = {"full": 4096, "smoke": 64}  # for a K×N pair when M is not given


def _name(model: Any) -> str | None:
    """A folder's own name, since reports travel."""
    if isinstance(model, str | os.PathLike):
        return (
            Path(model).expanduser().resolve().name
            if Path(model).expanduser().is_dir()
            else str(model)
        )
    return None if model is None else type(model).__name__


class WithLayers(WithFormats):
    IF_LISTED: ClassVar[tuple[str, ...]] = ("model",)

    M: Sizes = None
    shapes: Shapes
    model: Annotated[Any, PlainSerializer(_name)] = None

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        if given.get("model") not in (None, "") and not given.get("replay"):
            given["shapes"] = _with_model(given.get("shapes"), given["model"])
        return super().resolve(**given)

    @property
    def problems(self) -> list[sets.Layer]:
        return sets.layers(self.shapes or [], self.M, DEFAULT_M[self.preset])

    @staticmethod
    def layers_of(
        parameters: Parameters, shapes: Any = None, model: Any = None
    ) -> list[sets.Layer]:
        listed = _with_model(shapes, model) if model else shapes
        return sets.layers(
            parsed("shapes", read_shapes, listed), None, DEFAULT_M[parameters.preset]
        )

    def check_fit(self) -> None:
        """A low estimate: every contender's weight, and the fp32 tensors that checks work with."""
        size, contenders = 3 * self.torch_dtype.itemsize + 8, len(self.contenders)
        rotation = CACHE_MULTIPLE * self.capacity.cache_bytes * contenders
        for m, k, n in self.problems:
            self.fit("M", m, (k + n) * size, n * k * (contenders + size) + rotation, "shapes")


def _with_model(shapes: Any, model: Any) -> list[Any]:
    """`shapes`, and then the K×N of the model's linear layers, which its configuration tells."""
    from narrowlab.bench.models.skeleton import linear_shapes, skeleton_of

    if not isinstance(model, str | os.PathLike | nn.Module):
        raise ParameterError(
            f"model: expected a Hub id, a folder or an nn.Module, got {_name(model)}"
        )
    pairs = linear_shapes(
        model if isinstance(model, nn.Module) else skeleton_of(str(model).strip())
    )
    return [*(parsed("shapes", read_shapes, shapes) if shapes else ()), *pairs]
