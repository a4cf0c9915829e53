"""An `nn.Embedding` whose table is stored in a format."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from narrowlab.nn.convolution import QuantConv2d
from narrowlab.nn.owner import MatrixOwner
from narrowlab.nn.rows import row_keys


class QuantEmbedding(MatrixOwner, nn.Embedding):  # type: ignore[override]
    """A call decodes only the rows that it asks for."""

    _by_row: list[str]

    @classmethod
    def adopt(cls, layer: nn.Module, matrix: Any) -> None:
        super().adopt(layer, matrix)
        vars(layer)["_by_row"] = row_keys(matrix.format, matrix._shape[1])

    @classmethod
    def class_for(cls, dense_class: Any) -> type[nn.Module]:
        return cls if dense_class is nn.Embedding else _beneath(dense_class)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.matrix(input.reshape(-1), self._by_row)
        return rows.view(*input.shape, self.embedding_dim)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.num_embeddings, self.embedding_dim

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A class that was made by `_beneath` has no name for pickle to find."""
        return _blank, (self.dense_class,), self.__getstate__()


@cache
def _beneath(subclass: type) -> type[nn.Module]:
    """A subclass keeps its `forward`, as Gemma's must for its scale; `super()` then finds ours."""
    return type(f"Quant{subclass.__name__}", (subclass, QuantEmbedding), {})


def _blank(dense_class: type[nn.Module]) -> nn.Module:
    return object.__new__(QuantEmbedding.class_for(dense_class))


def owner_class(layer: nn.Module) -> type[MatrixOwner] | None:
    """What `layer` becomes when it is quantized, unless it is a linear layer."""
    if isinstance(layer, nn.Conv2d):
        return QuantConv2d
    return QuantEmbedding if isinstance(layer, nn.Embedding) else None
