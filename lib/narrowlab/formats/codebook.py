"""The codebook formats: rotated rows of unit length, as indices of their nearest centroids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowlab.formats.base import Format, Layout, Shape, Slot, Tensors, plan_product
from narrowlab.numerics import lloyd_max, recovery, sylvester
from narrowlab.ops import codebook
from narrowlab.ops.codebook import CodebookWeight
from narrowlab.ops.codebook.reference import SMALLEST_NORM
from narrowlab.runtime.builder import PlanBuilder


def encode_rows(rows: Tensor, norms: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The packed indices of fp32 `rows` over their `norms`, and the centroids that they index."""
    book = lloyd_max.codebook(bits, max(rows.shape[1], lloyd_max.FEWEST_COORDINATES))
    unit = rows / norms.clamp(min=SMALLEST_NORM)[:, None]
    indices = torch.bucketize(unit, rows.new_tensor(book.boundaries), out_int32=True)
    return codebook.pack(indices, bits), rows.new_tensor(book.centroids)


@dataclass(frozen=True)
class Codebook(Format):
    """Activations are rotated, and keep their dtype."""

    name: str
    bits: int
    k_multiple = 16

    @property
    def prefix(self) -> str:
        return ""  # the keys are OrbitQuant's, and no other format has them

    def layout(self, shape: Shape) -> Layout:
        n, k = shape
        table = self._table(k)
        return {
            "packed_weight_indices": Slot((n * k * self.bits // 8,), torch.uint8),
            "row_norms": Slot((n,), torch.bfloat16),
            "permutation": Slot((k,), torch.int32),
            "signs": Slot((k,), torch.int8),
        } | {key: Slot(tuple(part.shape), part.dtype) for key, part in table.items()}

    def why_damaged(self, tensors: Tensors) -> str | None:
        permutation, signs = _basis(tensors)
        if not torch.equal(
            permutation.sort().values.cpu().long(), torch.arange(len(signs), device="cpu")
        ):
            return "its permutation does not name each column once"
        if (signs.abs() != 1).any():
            return "its signs are not all ±1"
        return (
            None if tensors["row_norms"].isfinite().all() else "its row_norms hold NaN or infinity"
        )

    def quantize(self, weight: Tensor) -> Tensors:
        shared = self.shared_tensors(k := weight.shape[1], weight.device)
        values = self.values(shared)
        boundaries = values.new_tensor(lloyd_max.codebook(self.bits, k).boundaries)
        streams, norms = [], []
        for rows in weight.chunk(4):  # which bounds the fp32 copies
            rotated = sylvester.rotate(rows, *_basis(shared))
            lengths = rows.float().square().sum(1).sqrt_()
            norms.append(recovery.row_norms(rotated, lengths, boundaries, values))
            streams.append(encode_rows(rotated, norms[-1], self.bits)[0])
        return {
            "packed_weight_indices": torch.cat(streams),
            "row_norms": torch.cat(norms).bfloat16(),
        } | shared

    def shared_tensors(self, k: int, device: torch.device) -> Tensors:
        """The rotation and the codebook, which depend on no weight."""
        permutation, signs = sylvester.draw(k, device)
        table = {key: part.to(device) for key, part in self._table(k).items()}
        return {"permutation": permutation, "signs": signs} | table

    @staticmethod
    def values(tensors: Tensors) -> Tensor:
        """What each index decodes to, before its row's norm."""
        return tensors["levels"] * tensors["step"] if "step" in tensors else tensors["centroids"]

    def dequantize(self, tensors: Tensors, shape: Shape) -> Tensor:
        rotated = _decode(self.weight(tensors, shape), torch.float32)
        return sylvester.unrotate(rotated, *_basis(tensors))

    def plan_linear(
        self, plan: PlanBuilder, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        rotated = codebook.rotate.plan(plan, x, *_basis(tensors))
        return codebook.linear.plan(plan, rotated, self.weight(tensors, shape), bias)

    def plan_gradient(
        self, plan: PlanBuilder, gradient: Tensor, tensors: Tensors, shape: Shape
    ) -> Tensor:
        weight = plan.empty(shape, gradient.dtype)
        plan.call(_decode, self.weight(tensors, shape), weight.dtype, into=weight)
        rotated = plan_product(plan, gradient, weight)
        plain = plan.empty(rotated.shape, rotated.dtype)
        return plan.call(codebook.unrotate, rotated, *_basis(tensors), into=plain)

    def weight(self, tensors: Tensors, shape: Shape) -> CodebookWeight:
        """In the rotated basis."""
        indices, norms = tensors["packed_weight_indices"], tensors["row_norms"]
        step = tensors.get("step")
        centroids = tensors["centroids" if step is None else "levels"]
        return CodebookWeight(indices, norms, centroids, self.bits, *shape, step)

    def _table(self, k: int) -> Tensors:
        return {"centroids": _floats(lloyd_max.codebook(self.bits, k).centroids)}


@dataclass(frozen=True)
class CodebookA4(Codebook):
    """Activations take a 4-bit codebook too. Both are rounded to int8 `levels` times a `step`."""

    @property
    def operand_bits(self) -> int:
        return 8

    def plan_linear(
        self, plan: PlanBuilder, x: Tensor, tensors: Tensors, bias: Tensor | None, shape: Shape
    ) -> Tensor:
        tokens = codebook.quantize.plan(plan, x, *_basis(tensors))
        return codebook.linear_int8.plan(plan, tokens, self.weight(tensors, shape), bias, x.dtype)

    def _table(self, k: int) -> Tensors:
        book = lloyd_max.codebook(self.bits, k)
        return {"levels": _floats(book.levels).to(torch.int8), "step": _floats((book.step,))}


def _floats(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _basis(tensors: Tensors) -> tuple[Tensor, Tensor]:
    return tensors["permutation"], tensors["signs"]


def _decode(weight: CodebookWeight, dtype: torch.dtype) -> Tensor:
    if weight.step is not None:
        weight = weight._replace(centroids=weight.centroids * weight.step, step=None)
    return codebook.decode(weight, dtype)
