"""The parameters of a study of linear layers."""

import os
from typing import Annotated, Any, ClassVar, Self

from pydantic import PlainSerializer
from torch import nn

from narrowlab.bench import shapes as sets
from narrowlab.bench.models.skeleton import linear_shapes, name_of, skeleton_of
from narrowlab.bench.parameters.common import ParameterError, parsed
from narrowlab.bench.parameters.fields import Shapes, Sizes, read_shapes
from narrowlab.bench.parameters.formats import WithFormats
from narrowlab.bench.timing import CACHE_MULTIPLE

DEFAULT_M = {"full": 4096, "smoke": 64, "cpu": 16}  # for a K×N pair when M is not given


class WithLayers(WithFormats):
    IF_LISTED: ClassVar[tuple[str, ...]] = ("model",)

    M: Sizes = None
    shapes: Shapes
    model: Annotated[Any, PlainSerializer(name_of)] = None

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        if given.get("model") not in (None, "") and not given.get("replay"):
            given["shapes"] = with_model(given.get("shapes"), given["model"])
        return super().resolve(**given)

    @property
    def problems(self) -> list[sets.Layer]:
        return sets.layers(self.shapes or [], self.M, DEFAULT_M[self.preset])

    def check_fit(self) -> None:
        """A low estimate: every contender's weight, and the fp32 tensors that checks work with."""
        size, contenders = 3 * self.torch_dtype.itemsize + 8, len(self.contenders)
        rotation = CACHE_MULTIPLE * self.capacity.cache_bytes * contenders
        for m, k, n in self.problems:
            self.fit("M", m, (k + n) * size, n * k * (contenders + size) + rotation, "shapes")


def with_model(shapes: Any, model: Any) -> list[Any]:
    """`shapes`, and then the K×N of the model's linear layers, which its configuration tells."""
    if isinstance(model, str | os.PathLike):
        model = skeleton_of(str(model).strip())
    if not isinstance(model, nn.Module | None):
        raise ParameterError(f"model: a {name_of(model)} is no Hub id, folder or nn.Module")
    listed = parsed("shapes", read_shapes, shapes) if shapes else []
    return [*listed, *(() if model is None else linear_shapes(model))]
